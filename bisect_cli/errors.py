"""What stops a command short of a verdict. Each message names the cause and the way out."""

from __future__ import annotations


class CaseError(ValueError):
    """The command or a case file is wrong, and no engine has started: exit status 2."""


class NoVerdict(Exception):
    """A side refused, crashed or hung, or the tool could not go on: exit status 125."""

    def __init__(self, message: str, log: str | None = None, refused: bool = False) -> None:
        super().__init__(message)
        self.log = log  # the end of the side's log
        self.refused = refused  # the side said no, as opposed to dying
