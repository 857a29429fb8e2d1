"""Finds the parts of a sentence that a reader will copy, and which no view may break: commands, flags and paths."""

from __future__ import annotations

import re

_SHELL_WORD = r"""(?:'[^']{0,4096}'|"[^"]{0,4096}"|\S)+"""
_FLAG = rf"\(?--?[a-z][\w-]*(?:(?:=| (?![-(])){_SHELL_WORD})?"
_PROGRAM = (
    r"bisect-cli (?:run|search|record|show|shrink|import|engines|cache)|(?:uv )?pip install|python3? -m"
)
# A command ends with its sentence, or where a remark in brackets starts.
_COMMAND = rf"(?:{_PROGRAM})(?:(?<!\w\.) (?!\(){_SHELL_WORD})*"
# A folder's name may hold spaces, so a path goes on if one of the next three words has a slash too.
_PATH = r"(?=\S*[/\\])\S+(?:(?<![,;:.]) (?:[^\s/\\]*[^\s/\\,;:.] ){0,2}[^\s/\\~.-][^\s/\\]*[/\\]\S*)*"
_PASTED = re.compile(rf"(?<!\S)(`[^`]{{1,4096}}`\S*|{_COMMAND}|{_FLAG}(?: {_FLAG})*|{_PATH})")


def parts(sentence: str) -> list[tuple[str, bool]]:
    """The sentence in pieces, each with whether it must stay whole."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_PASTED.split(sentence)) if piece]


def words(sentence: str) -> list[str]:
    """The pieces between which a line may break, and the runs of spaces between them."""
    found: list[str] = []
    for piece, whole in parts(sentence):
        found += [piece] if whole else re.findall(r" +|[^ ]+", piece)
    return found
