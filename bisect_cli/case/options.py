"""Checks the options of a run, by one rule whether they come from the command line, Python or a file."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bisect_cli.case.ids import MAX_PROMPT_TOKENS
from bisect_cli.case.pasted import hub_reference, whole_checkpoint
from bisect_cli.case.paths import model_or_hub_id
from bisect_cli.case.types import Options
from bisect_cli.case.values import as_bool, as_float, as_int, as_text, plain_key, shown, suggestion
from bisect_cli.errors import CaseError

MAX_STEPS = 100_000
MAX_REPEAT = 1000
MAX_CONCURRENCY = 256
_TOLERANCES = {"atol", "rtol"}
_RULES = {"threshold", *_TOLERANCES}
_ONLY_FROM_THE_USER = ("trust", "json", "markdown", "html", "bundle")


def checked_options(given: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Those that are set, typed, by the names of `Options` (and `chat`)."""
    options = {}
    for written, value in given.items():
        key = plain_key(written)
        if value is None:
            continue
        if key == "no_cache":
            key, value = "cache", not as_bool(key, value)
        if key in _ONLY_FROM_THE_USER:
            raise CaseError(f"{key} cannot be set here. Give --{key} on the command line.")
        if key == "referee":
            model = whole_checkpoint(hub_reference(as_text(key, value).strip()), base)
            options[key] = model_or_hub_id("The referee", model, base)
        elif key in _READERS:
            options[key] = _READERS[key](key.replace("_", "-"), value)
        else:
            known = [*_READERS, "referee"]
            hint = suggestion(key, known) or f" The options are {', '.join(known)}."
            raise CaseError(f"There is no option {shown(key)}.{hint}")
    if "threshold" in options and _TOLERANCES & set(options):
        raise CaseError("threshold is one rule, and atol with rtol is another. Give one of the two.")
    return options


def merged_options(from_files: Mapping[str, Any], from_user: Mapping[str, Any]) -> Options:
    merged = dict(from_files)
    if from_user.keys() & _RULES:  # the user's rule replaces a file's other one
        for key in _TOLERANCES if "threshold" in from_user else ["threshold"]:
            merged.pop(key, None)
    merged.update(from_user)
    merged.pop("chat", None)
    options = Options(**merged)
    if both := sorted(set(options.ignore) & set(options.require)):
        raise CaseError(f"{shown(both[0])} is both ignored and required. Drop one of the two.")
    return options


def _threshold(key: str, value: Any) -> float | None:
    if str(value).strip().lower() == "auto":
        return None
    try:
        return as_float(key, value, 0)
    except CaseError:
        raise CaseError(f"{key} must be auto or a number from 0, such as 1e-3, not {shown(value)}.") from None


def _timeout(key: str, value: Any) -> float:
    seconds = as_float(key, value)
    if not 0 < seconds <= 1e6:
        raise CaseError(f"{key} must be a number of seconds above 0 and up to 1,000,000, not {seconds:g}.")
    return seconds


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    # A comma parts two patterns, except inside brackets.
    patterns = [
        part.strip() for item in items for part in re.findall(r"(?:\[[^]]*\]|[^,])+", as_text(key, item))
    ]
    if not all(patterns) or len(patterns) < len(items):
        raise CaseError(f"{key} has an empty pattern. Name tensors, as in attn, 3.attn or '*_cache'.")
    return tuple(dict.fromkeys(patterns))


def _rows(key: str, value: Any) -> str | tuple[int, ...]:
    text = (
        ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value).strip().lower()
    )
    if text in ("auto", "all"):
        return text
    rows: set[int] = set()
    for part in text.strip("[], ").split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:(?:-|\.\.)\s*([0-9]{1,9})\s*)?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise CaseError(f"{key} must be auto, all, or positions such as 5,100-120, not {shown(part)}.")
        first, last = int(match[1]), as_int("A row", match[2] or match[1], 0, MAX_PROMPT_TOKENS)
        if len(rows) + last - first > MAX_PROMPT_TOKENS:
            raise CaseError(f"{key} names more positions than the limit of {MAX_PROMPT_TOKENS:,}.")
        rows.update(range(first, last + 1))
    return tuple(sorted(rows))


def _not_negative(key: str, value: Any) -> float:
    return as_float(key, value, 0)


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "steps": lambda key, value: as_int(key, value, 1, MAX_STEPS),
    "chat": as_bool,
    "threshold": _threshold,
    "atol": _not_negative,
    "rtol": _not_negative,
    "max_kl": _not_negative,
    "ignore": _patterns,
    "require": _patterns,
    "rows": _rows,
    "timeout": _timeout,
    "repeat": lambda key, value: as_int(key, value, 1, MAX_REPEAT),
    "concurrency": lambda key, value: as_int(key, value, 1, MAX_CONCURRENCY),
    "cache": as_bool,
    "dry_run": as_bool,
}
