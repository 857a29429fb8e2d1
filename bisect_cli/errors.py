"""What stops a command short of a verdict. Each message names the cause and the way out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from bisect_hooks.core.errors import Refusal


class CaseError(ValueError):
    """The command or a case file is wrong, and no engine has started: exit status 2."""


class NoVerdict(Exception):
    """A side refused, crashed or hung, or the tool could not go on: exit status 125."""

    def __init__(self, message: str, log: str | None = None, refused: bool = False) -> None:
        super().__init__(message)
        self.log = log  # the end of the side's log
        self.refused = refused  # the side said no, as opposed to dying


def refused(message: str) -> NoVerdict:
    """What was asked for cannot be run. Nothing has crashed."""
    return NoVerdict(message, refused=True)


@contextmanager
def refusal_as_case_error() -> Iterator[None]:
    """For the hooks' readers, when they are used on the user's input."""
    try:
        yield
    except Refusal as refusal:
        raise CaseError(str(refusal)) from None


@contextmanager
def refusal_as_no_verdict() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refused(str(refusal)) from None
