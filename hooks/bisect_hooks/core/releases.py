"""The warning for a library that is newer than any release of it that we have run."""

from __future__ import annotations

import re

from bisect_hooks.core.types import Note

RELEASE = "release"  # a report shows notes of this kind as warnings


def newer_than_tested(library: str, release: str, newest_tested: str, checked: str) -> tuple[Note, ...]:
    """One note for a description, or none.

    `checked` says what the engine has verified at its start. An engine refuses a release that fails that check.
    """
    tested = _numbers(newest_tested)
    own = _numbers(release)[: len(tested)]
    if own and own <= tested:
        return ()
    message = (
        f"{library} {release} is not among the releases that this tool was tested with, which end at "
        f"{newest_tested}. It was checked that {checked}. If the verdict surprises you, update bisect-cli."
    )
    return (Note(RELEASE, message),)


def _numbers(release: str) -> tuple[int, ...]:
    """`0.35.0+cpu` and `0.35.0rc1` are (0, 35, 0), and `b9222` is (9222,)."""
    found = re.match(r"[a-z]?(\d+(?:\.\d+)*)", release)
    return tuple(map(int, found[1].split("."))) if found else ()
