"""Reads the files that users write, as editors on any system really save them, within stated limits."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from bisect_cli.errors import CaseError

MAX_SETTINGS_BYTES = 1 << 20
MAX_PROMPT_BYTES = 64 << 20
STDIN = Path("-")

_inputs: ContextVar[set[Path] | None] = ContextVar("inputs", default=None)


@contextlib.contextmanager
def collect_inputs(into: set[Path]) -> Iterator[None]:
    """Gather every path that a case reads or names, even if it then fails, so that no output replaces one."""
    token = _inputs.set(into)
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: Path) -> None:
    if (inputs := _inputs.get()) is not None:
        inputs.add(path)


def read_text(path: Path, limit: int) -> str:
    """A file's text, with its line ends as they are. `-` is standard input."""
    try:
        if path == STDIN:
            data = sys.stdin.buffer.read(limit + 1)
        else:
            note_input(path)
            if path.is_dir():
                raise CaseError(f"{path} is a folder, and a file is needed here.")
            with path.open("rb") as file:
                data = file.read(limit + 1)
    except FileNotFoundError:
        raise CaseError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise CaseError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > limit:
        raise CaseError(f"{path} is over the limit of {limit >> 20} MB for a file of its kind.")
    try:
        text = data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CaseError(f"{path}, line {line}, is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise CaseError(f"{path} is not text: it holds zero bytes. Save it as UTF-8.")
    return text


def read_lines(path: Path, limit: int) -> str:
    """The text of a file whose line ends mean nothing, with all of them as `\\n`."""
    return read_text(path, limit).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
