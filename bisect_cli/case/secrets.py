"""Keeps tokens, keys and passwords out of reports, traces, logs and printed commands."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

REDACTED = "<redacted>"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(r"passw(or)?d|passphrase|secret|credential|apikey|(access|auth|hf)token(?![is])|cookie")
_LAST_WORDS = {"token", "key", "auth", "authorization", "bearer", "pass", "pwd", "pat", "dsn"}
# `eos_token` and `cache_key` are the model's business, and hiding them would hide a difference.
_HARMLESS_BEFORE = {
    "token": {
        *("bos", "eos", "pad", "unk", "sep", "cls", "mask", "eot", "eod", "boi", "eoi"),
        *("stop", "start", "end", "special", "image", "video", "audio", "vision"),
        *("per", "first", "last", "next", "new", "max", "min"),
    },
    "key": {"cache", "sort", "rng", "prng", "query", "quantize"},
    "pass": {"forward", "backward", "single", "one", "two"},
}
_URL_LOGIN = re.compile(r"(?<=://)[^/\s?#]+(?=@)")
_URL_QUERY = re.compile(
    r"(?i)([?&][\w-]{0,40}(?:token|key|sig|signature|secret|password|credential)=)[^&\s'\"]+"
)
_KNOWN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{16,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|sk-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|ya29\.[\w.-]{20,})|(?<=Bearer )[\w.~+/=-]{12,}"
)
_SHORTEST_SCRUBBED = 4  # a shorter value, such as 1, would match all over a log


def is_secret(key: str) -> bool:
    """Whether a setting's name says that its value is a secret."""
    name = key.rpartition(".")[2]
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or key == "api_key_env":  # a variable's name, not its value
        return False
    if _ALWAYS.search("".join(words)) or words[-2:] == ["key", "id"]:
        return True
    before = words[-2] if len(words) > 1 else None
    if words[-1] in _LAST_WORDS:
        return before not in _HARMLESS_BEFORE.get(words[-1], ())
    return words[:2] == ["hf", "token"]


def redact(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the settings that is safe to show and to store."""
    known = _secrets_of(settings)

    def hide(value: Any, secret: bool) -> Any:
        if isinstance(value, Mapping):
            # The keys of `names` are tensors, such as `attention.key`.
            return {
                key: item if key == "names" else hide(item, secret or is_secret(str(key)))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [hide(item, secret) for item in value]
        if secret and _holds_something(value):
            return REDACTED
        return _without(value, known) if isinstance(value, str) else value

    return hide(settings, False)


def redact_loaded(loaded: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """What an engine says that it chose may repeat a secret of the side's settings, under any key."""
    return redact({"loaded": loaded, "given": settings})["loaded"]


def scrub(text: str, settings: Mapping[str, Any]) -> str:
    """The text, without these settings' secrets or anything that has the shape of one."""
    return _without(text, _secrets_of(settings))


def _holds_something(value: Any) -> bool:
    return not isinstance(value, bool) and value not in (None, "")


def _secrets_of(settings: Mapping[str, Any]) -> list[str]:
    def walk(value: Any, secret: bool) -> Iterator[str]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                if key != "names":
                    yield from walk(item, secret or is_secret(str(key)))
        elif isinstance(value, list | tuple):
            for item in value:
                yield from walk(item, secret)
        elif secret and _holds_something(value):
            yield str(value)
        elif isinstance(value, str):
            yield from (login.rpartition(":")[2] for login in _URL_LOGIN.findall(value) if ":" in login)

    found = {value for value in walk(settings, False) if len(value) >= _SHORTEST_SCRUBBED}
    found |= {repr(value)[1:-1] for value in found}  # as a traceback would spell it
    return sorted(found, key=len, reverse=True)


def _without(text: str, known: list[str]) -> str:
    for value in known:
        text = text.replace(value, REDACTED)
    text = _URL_QUERY.sub(rf"\1{REDACTED}", _URL_LOGIN.sub(REDACTED, text))
    return _KNOWN_SHAPES.sub(REDACTED, text)
