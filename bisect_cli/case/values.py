"""Gives a value its key's type, however it is spelt."""

from __future__ import annotations

import difflib
import functools
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from bisect_cli.case.documents import Bare, parse_json
from bisect_cli.case.secrets import scrub
from bisect_cli.errors import CaseError
from bisect_hooks.core.settings import Setting

_SPELLINGS = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("i8", "8bit"), "int8"),
    **dict.fromkeys(("i4", "4bit"), "int4"),
    **dict.fromkeys(("off", "no", "false"), "none"),
}
_YES, _NO = ("true", "yes", "y", "on", "1"), ("false", "no", "n", "off", "0")
_LITERALS = {"true": True, "yes": True, "false": False, "no": False, "null": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30}(_[0-9]{3}){0,9})")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")


def shown(value: Any) -> str:
    """A user's value, short and safe enough for a message."""
    text = scrub(repr(value), {})
    return text if len(text) <= 60 else f"{text[:57]}..."


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word[:100], list(known), 1, cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def plain_key(key: Any) -> str:
    """`Max-KL`, `maxKl` and `max kl` are all `max_kl`."""
    return _plain_key(str(key))


@functools.lru_cache(maxsize=1024)  # the rows of a prompts file have the same few
def _plain_key(key: str) -> str:
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", key.strip().lstrip("-"))
    return re.sub(r"[-\s]+", "_", words).lower()


def typed(setting: Setting, key: str, value: Any) -> Any:
    if setting.type is bool:
        return as_bool(key, value)
    if setting.type is int:
        return as_int(key, value, setting.minimum)
    if setting.type is float:
        return as_float(key, value, setting.minimum)
    if setting.choices:
        return as_choice(key, value, setting.choices)
    if setting.type is not str:
        return as_it_looks(key, value)
    if isinstance(value, list | tuple):  # several releases, or several patterns
        return (" " if key == "requires" else ",").join(as_text(key, item).strip() for item in value)
    return as_text(key, value) if key.startswith("env.") else as_text(key, value).strip()


def as_bool(key: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _YES + _NO:
        raise CaseError(f"{key} must be true or false, not {shown(value)}.")
    return word in _YES


def as_float(key: str, value: Any, minimum: float | None = None) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise CaseError(f"{key} must be a number, such as 0.5 or 1e-3, not {shown(value)}.")
    if minimum is not None and number < minimum:
        raise CaseError(f"{key} must be at least {minimum:g}, not {number:g}.")
    return number


def as_int(key: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    number = value
    if not isinstance(value, int):
        try:
            number = as_float(key, value)
        except CaseError:
            number = None
    if number is None or isinstance(number, bool) or number != int(number):
        raise CaseError(f"{key} must be a whole number, in digits alone, not {shown(value)}.")
    if minimum is not None and number < minimum:
        raise CaseError(f"{key} must be at least {minimum}, not {shown(int(number))}.")
    if maximum is not None and number > maximum:
        raise CaseError(f"{key} is {shown(int(number))}, over the limit of {maximum:,}.")
    return int(number)


def as_text(key: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise CaseError(f"{key} must be text, not a {type(value).__name__}.")
    if "\0" in str(value):
        raise CaseError(f"{key} holds a zero byte. Remove it.")
    return str(value)


def as_choice(key: str, value: Any, choices: tuple[str, ...]) -> str:
    word = re.sub(r"^(torch|jnp|np|mx)\.", "", str(value).strip().lower())
    for choice in choices:
        if plain_key(choice.lower()) == plain_key(word):
            return choice
    for choice in choices:
        if _SPELLINGS.get(choice, choice) == _SPELLINGS.get(word, word):
            return choice
    raise CaseError(
        f"{key} cannot be {shown(value)}.{suggestion(word, choices)} Choose from {', '.join(choices)}."
    )


def as_it_looks(key: str, value: Any) -> Any:
    """For a key whose type only the engine knows. Quoted text stays text. The result is strict JSON."""
    if isinstance(value, Mapping):
        return {str(name): as_it_looks(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_it_looks(key, item) for item in value]
    if isinstance(value, float):
        return as_float(key, value)
    if value is None or isinstance(value, int):
        return value
    if not isinstance(value, Bare):
        return str(value)
    text = value.strip()
    if text == "None" or text.lower() in _LITERALS:  # but `none` is a word that engines use
        return _LITERALS.get(text.lower())
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    if text.startswith(("[", "{", '"', "'")):
        try:
            return as_it_looks(key, parse_json(text))
        except ValueError:
            pass
    return text
