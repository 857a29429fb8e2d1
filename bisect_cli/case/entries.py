"""Settings as they were written: not yet typed, and each knowing where it came from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_cli.case.documents import Bare, flatten
from bisect_cli.case.pasted import hub_reference
from bisect_cli.case.secrets import is_secret
from bisect_cli.case.values import plain_key, shown
from bisect_cli.errors import CaseError

MAX_SETTINGS = 10_000
ASSIGNMENT = re.compile(r"\s*-{0,2}(\w[\w.{}/*-]*)\s*=(.*)", re.DOTALL)

Given = Mapping[str, Any] | Iterable[str]  # a table, or KEY=VALUE words


@dataclass(frozen=True)
class Entry:
    key: str
    value: Any
    file: Path | None = None  # None: the user's own word, on the command line or in Python
    shared: bool = False  # meant for both sides, so that one of them may not know it

    @property
    def base(self) -> Path:
        return self.file.parent if self.file else Path.cwd()

    def error(self, message: object) -> CaseError:
        return CaseError(f"In {self.file}: {message}" if self.file else str(message))


def entries(given: Given, file: Path | None = None, shared: bool = False) -> list[Entry]:
    if isinstance(given, Mapping):
        pairs = list(flatten(given))
    else:
        pairs = [_assignment(word) for word in ([given] if isinstance(given, str) else given)]
    if len(pairs) > MAX_SETTINGS:
        raise Entry("", None, file).error(f"There are more settings than the limit of {MAX_SETTINGS:,}.")
    found = [_entry(_key(key), value, file, shared) for key, value in pairs]
    if file:  # on the command line the later one wins, but a table has no order to go by
        seen: dict[str, Any] = {}
        for entry in found:
            if entry.key in seen and seen[entry.key] != entry.value:
                raise entry.error(f"{entry.key} is set twice. Keep one.")
            seen[entry.key] = entry.value
    return found


def _entry(key: str, value: Any, file: Path | None, shared: bool) -> Entry:
    if key in ("model", "tokenizer") and isinstance(value, str):
        value = hub_reference(value)
    return Entry(key, value, file, shared)


def _assignment(word: str) -> tuple[str, Bare]:
    if match := ASSIGNMENT.fullmatch(word):
        return match[1], Bare(match[2])
    first = re.split(r"[\s:=]", word, maxsplit=1)[0]
    raise CaseError(
        f"{shown(first if is_secret(first) else word)} is no setting. Write KEY=VALUE, as in dtype=bf16."
    )


def _key(key: str) -> str:
    head, dot, rest = key.partition(".")
    head, rest = plain_key(head), rest.strip()
    # Letter case matters in a variable's name and a tensor's. A key in capitals elsewhere is only shouted.
    return head + dot + (rest.lower() if rest.isupper() and head not in ("env", "names") else rest)
