"""A command's words as one line that can be pasted into a shell."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence


def quote(argv: Sequence[str], windows: bool = os.name == "nt") -> str:
    """One line that a POSIX shell, or PowerShell on Windows, reads back as these words."""
    return " ".join(_powershell(word) if windows else _posix(word) for word in argv)


def _posix(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A control character would act on the terminal that shows the command.
    return "$'" + "".join(c if c.isprintable() and c not in "\\'" else _hex(c) for c in word) + "'"


def _hex(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))


def _powershell(word: str) -> str:
    if re.fullmatch(r"[\w=:./\\+-]+", word):
        return word
    if word.isprintable():
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"
    return '"' + "".join(c if c.isalnum() or c == " " else f"`u{{{ord(c):x}}}" for c in word) + '"'
