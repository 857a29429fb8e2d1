"""What a user is meant to read when a side cannot go on."""

from __future__ import annotations

from collections.abc import Callable

crash_listeners: list[Callable[[str | None], None]] = []


class Refusal(Exception):
    """Something cannot be done as asked. The message names the cause and the way out, in a sentence or two."""


def first_line(error: BaseException) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300].rstrip(".") or type(error).__name__


def if_it_crashes(hint: str | None) -> None:
    """Leave a sentence for the user, in case native code ends the process during this call. None withdraws it."""
    for listener in crash_listeners:
        listener(hint)
