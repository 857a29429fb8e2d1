"""Finds out what a side is (a model, a file of settings, an engine's own file, a trace) and builds it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_cli.case.addresses import check_server, is_address, with_address
from bisect_cli.case.case_file import SECTIONS, CaseFile, read_case_file
from bisect_cli.case.documents import SUFFIXES, read_document
from bisect_cli.case.entries import Entry, entries
from bisect_cli.case.pasted import hub_reference, whole_checkpoint
from bisect_cli.case.paths import FUNCTION, absolute, existing
from bisect_cli.case.settings import all_engines, engine_of, last, resolve
from bisect_cli.case.trust import runs_code
from bisect_cli.case.types import Side
from bisect_cli.case.values import plain_key, suggestion
from bisect_cli.errors import CaseError
from bisect_hooks.core.settings import EngineInfo
from bisect_hooks.core.trace import is_trace

SideArgument = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Draft:
    """A side before its settings are checked."""

    name: str
    entries: list[Entry]  # later ones win
    file: CaseFile | None = None

    def __post_init__(self) -> None:
        self.entries[:] = with_address(self.entries)

    @property
    def trace(self) -> Path | None:
        model = last(self.entries, "model")
        path = absolute(str(model.value).strip(), model.base) if model else None
        return path if path and holds_trace(path) else None

    def engines(self) -> list[EngineInfo]:
        """Its engine. None runs for a trace."""
        return [] if self.trace else [engine_of(self.entries)]


def holds_trace(path: Path) -> bool:
    # A checkpoint may have a manifest of its own.
    return os.path.isdir(path) and is_trace(path) and not (path / "config.json").exists()


def draft_side(
    name: str, source: SideArgument | None, own_words: list[Entry], field: str | None = None
) -> Draft:
    """`own_words` are the user's settings for this side, which win over all that the source says."""
    if source is None:
        return Draft(name, own_words)
    if isinstance(source, Mapping):
        return Draft(name, entries(source) + own_words)
    text = hub_reference(os.fspath(source))
    if not text.strip():
        raise CaseError(f"Side {name.upper()} is empty. Give a model, a file of settings or a trace.")
    if is_address(text):
        return Draft(name, [Entry("url", text.strip()), *own_words])
    if FUNCTION.fullmatch(text):
        return Draft(name, [Entry("engine", "python"), Entry("entry", text), *own_words])
    if text.endswith(("config.json", ".index.json")):
        text = whole_checkpoint(text, Path.cwd())
    if text.lower().endswith(SUFFIXES) and not os.path.isdir(text):
        path = existing("The file", text, Path.cwd())
        if not _is_engines_own(path, own_words):
            file = read_case_file(path, field)
            return Draft(name, file.shared + file.tables[name] + own_words, file)
    return Draft(name, [Entry("model", text), *own_words])


def build_side(draft: Draft, others: Sequence[EngineInfo]) -> tuple[Side, list[tuple[Entry, Any]]]:
    """The side, and its entries from files that would run code. `others` are the other side's engines."""
    label = draft.name.upper()
    if trace := draft.trace:
        for entry in draft.entries:
            if entry.key != "model" and not entry.shared:
                way_out = "Record it again."
                if (label, entry.key) == ("A", "engine"):
                    way_out = "Record it again, or if it is the suspect, give it last: `run MODEL TRACE`."
                raise entry.error(f"Side {label} is a trace, so its {entry.key} cannot be set. {way_out}")
        return Side(draft.name, trace=existing("The trace", trace, Path.cwd())), []

    settings, winners = resolve(draft.entries, [*others, *_engines_of_file(draft)])
    info = engine_of(draft.entries)
    if info.needs_model and "model" not in settings:
        where = f"Set model in {draft.file.path}, or add" if draft.file else "Give one, or add"
        raise CaseError(f"Side {label} names no model. {where} -s model=MODEL.")
    if info.name == "server":
        check_server(settings)
    risky = [(e, settings[e.key]) for e in winners if e.file and runs_code(info, e.key, settings[e.key])]
    return Side(draft.name, settings), risky


def without_model(draft: Draft) -> Draft:
    """The second side of a lone trace: the settings in a trace are shown, and never obeyed."""
    return dataclasses.replace(draft, entries=draft.entries[1:])


def _engines_of_file(draft: Draft) -> list[EngineInfo]:
    """A file's shared key may be meant for its other table, even when that table is not in use."""
    if draft.file is None or not any(draft.file.tables.values()):
        return []
    other = "b" if draft.name == "a" else "a"
    return Draft(other, draft.file.shared + draft.file.tables[other]).engines()


def _is_engines_own(path: Path, own_words: Sequence[Entry]) -> bool:
    named = last(own_words, "engine")
    engines = [engine_of(own_words)] if named else all_engines()
    if last(own_words, "model") or not any(path.name.lower().endswith(info.own_files) for info in engines):
        return False
    try:
        document = read_document(path)
    except CaseError:
        return named is not None  # the engine's dialect may be wider than ours
    keys = {plain_key(key.partition(".")[0]) for key in document} if isinstance(document, dict) else set()
    if keys & {"engine", "model", *SECTIONS}:
        return False
    return named is not None or (bool(keys) and not suggestion("model", keys, 0.8))
