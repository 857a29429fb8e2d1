"""Reads a case file: shared settings on top, tables `a` and `b`, options under `run`, prompts under `requests`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_cli.case.documents import read_document
from bisect_cli.case.entries import Entry, entries
from bisect_cli.case.media import read_media, take_fields
from bisect_cli.case.options import checked_options
from bisect_cli.case.prompts import prompts_from
from bisect_cli.case.types import Prompt
from bisect_cli.case.values import as_text, plain_key
from bisect_cli.errors import CaseError
from bisect_hooks.core.types import Media

SECTIONS = ("a", "b", "run", "requests")
_INPUT_OPTIONS = {
    "prompt": "text",
    "prompt_file": "file",
    "token_ids": "token_ids",
    "prompt_length": "length",
}


@dataclass(frozen=True)
class CaseFile:
    path: Path
    shared: list[Entry]
    tables: Mapping[str, list[Entry]]  # "a" and "b"
    options: Mapping[str, Any]
    prompts: tuple[Prompt, ...]
    only_requests: bool  # whether all of them stand under `requests`, where --prompts finds them too
    field: str | None  # the field that held their prompts, if one was named
    media: tuple[Media, ...] = ()  # `image` and `audio` under `run`


def read_case_file(path: Path, field: str | None = None) -> CaseFile:
    """`field` is the user's --field, which wins over the file's."""
    document = read_document(path)
    if not isinstance(document, dict) or not document:
        raise CaseError(f"{path} holds no table of settings. It needs at least a model.")
    if "model_type" in document and "model" not in document:
        raise CaseError(
            f"{path} is a model's config, not a file of settings. Give its folder, {path.parent}."
        )
    if "verdict" in document and "schema" in document:
        raise CaseError(f"{path} is a report, not a file of settings. Read it with `bisect-cli show`.")
    sections, shared = _sections(document, path)
    run = {plain_key(key): value for key, value in sections["run"].items()}
    own_field = run.pop("field", None)
    field = field or (None if own_field is None else as_text("field", own_field))
    prompts = [] if sections["requests"] is None else prompts_from(sections["requests"], path, field)
    more = _input_options(run, path, field)
    try:
        media = tuple(read_media(kind, name, path.parent) for kind, name in take_fields(run))
        options = checked_options(run, path.parent)
        if options.get("dry_run"):  # its exit status of 0 would pass for agreement
            raise CaseError("dry_run cannot be set here. Give --dry-run on the command line.")
    except CaseError as error:
        raise CaseError(f"In {path}, under run: {error}") from None
    tables = {side: entries(sections[side], path) for side in "ab"}
    return CaseFile(
        path=path,
        shared=entries(shared, path, shared=True),
        tables=tables,
        options=options,
        prompts=(*prompts, *more),
        only_requests=not more,
        field=field,
        media=media,
    )


def _sections(document: Mapping[str, Any], path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    sections: dict[str, Any] = {"a": {}, "b": {}, "run": {}, "requests": None}
    shared = {}
    for key, value in document.items():
        head, dot, rest = key.partition(".")
        name = plain_key(head)
        if name not in SECTIONS:
            if key != "$schema":
                shared[key] = value
        elif name == "requests":
            if dot or sections[name] is not None:
                raise CaseError(f"In {path}: requests must be one list.")
            sections[name] = value
        elif value is not None:
            if isinstance(value, str) and name != "run" and not dot:
                value = {"model": value}
            table = {rest: value} if dot else value
            if not isinstance(table, dict):
                raise CaseError(f"In {path}: {name} must be a table of keys and values.")
            if twice := sorted(set(table) & set(sections[name])):
                raise CaseError(f"In {path}: {name}.{twice[0]} is set twice. Keep one.")
            sections[name] |= table
    return sections, shared


def _input_options(run: dict[str, Any], path: Path, field: str | None) -> list[Prompt]:
    """Take the command line's input options out of `run`, where they mean the same."""
    prompts = prompts_from(run.pop("prompts"), path, field) if "prompts" in run else []
    for option, kind in _INPUT_OPTIONS.items():
        if (value := run.pop(option, None)) is not None:
            values = value if isinstance(value, list) and kind != "token_ids" else [value]
            prompts += prompts_from([{kind: item} for item in values], path)
    return prompts
