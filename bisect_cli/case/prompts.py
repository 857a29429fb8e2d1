"""Reads files of prompts: JSON in one piece or by the line, a case file's `requests`, a CSV table, plain text."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bisect_cli.case.attachments import attached
from bisect_cli.case.bodies import Reader
from bisect_cli.case.chats import is_conversation
from bisect_cli.case.documents import Bare, parse_json, read_document, unpasted
from bisect_cli.case.files import MAX_PROMPT_BYTES, read_lines
from bisect_cli.case.ids import without_arrays
from bisect_cli.case.paths import input_path
from bisect_cli.case.types import Prompt
from bisect_cli.case.values import plain_key, shown
from bisect_cli.errors import CaseError

MAX_REQUESTS = 100_000

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_COMMENT = ("#", "//")
_STARTS_AS_JSON = re.compile(r"""\{\s*(["']|//|/\*|$)|\[\s*([{"\[]|$)""")
_NEXT_TABLE = re.compile(r"(?m)(?<=^\})\s*\n(?=\{)")  # between indented tables, as jq prints them

Located = tuple[str, Any]  # where a request stands in its file, and the request


def prompts_from(items: Any, file: Path, field: str | None = None) -> list[Prompt]:
    """A list of requests in a case file, or the name of a file that holds them."""
    if isinstance(items, str) and items.lower().endswith((*_JSON, *_TABLES)):
        return _read(input_path(items, file), field, follow=False)
    return _prompts(_numbered(items), Reader(file, field), file)


def read_prompts(path: Path, field: str | None = None) -> list[Prompt]:
    """A `--prompts` file."""
    return _read(path, field, follow=True)


def as_chat(prompts: Sequence[Prompt]) -> list[Prompt]:
    if not any(prompt.text or prompt.messages or prompt.media for prompt in prompts):
        raise CaseError(
            "--chat puts a text into the model's chat template, and no prompt is a text. Add -p TEXT."
        )
    if any(prompt.pair is not None for prompt in prompts):
        raise CaseError("A pair of texts has no place in a chat template. Leave out --chat.")
    return [prompt if prompt.text is None else _as_message(prompt) for prompt in prompts]


def _as_message(prompt: Prompt) -> Prompt:
    message = {"role": "user", "content": prompt.text}
    return attached(dataclasses.replace(prompt, text=None, messages=(message,), media=()), prompt.media)


def check_batches(prompts: Sequence[Prompt]) -> None:
    series: dict[str, str | None] = {}
    for prompt in prompts:
        if prompt.batch is not None and prompt.media:
            raise CaseError(
                f"A request of batch {shown(prompt.batch)} has an image or a sound, and those run one request "
                "at a time. Take out its batch."
            )
        if prompt.batch is not None and series.setdefault(prompt.batch, prompt.series) != prompt.series:
            raise CaseError(
                f"The requests of batch {shown(prompt.batch)} name different series, but a batch runs at once "
                "on one engine. Give them all the same series, or split the batch."
            )


def _read(path: Path, field: str | None, follow: bool) -> list[Prompt]:
    """With `follow`, it may be a case file whose `requests` name another file."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".arrow", ".xlsx", ".gz", ".zst"):
        raise CaseError(f"{path} is not text. Unpack or export it as JSON Lines, a request on each line.")
    if suffix in (".toml", ".yaml", ".yml", ".jsonc", ".json5"):
        items = [("", read_document(path))]
    elif suffix in _TABLES:
        items = list(_table_rows(unpasted(read_lines(path, MAX_PROMPT_BYTES)), path))
    else:
        items = _json_or_text(read_lines(path, MAX_PROMPT_BYTES), path)
    if len(items) == 1 and not items[0][0]:
        requests = _requests_in(items[0][1])
        if follow and isinstance(requests, str):
            return prompts_from(requests, path, field)
        items = _numbered(requests)
    elif is_conversation(messages := [item for _, item in items]):  # a message on each line
        items = _numbered(messages)
    if field and not any(isinstance(item, dict) for _, item in items):
        raise CaseError(f"The requests in {path} have no fields. Leave --field out.")
    prompts = _prompts(items, Reader(path, field, guess=suffix not in _TABLES), path)
    if not prompts:
        raise CaseError(f'{path} holds no requests. Write one on each line, such as {{"text": "Hello"}}.')
    return prompts


def _requests_in(document: Any) -> Any:
    if isinstance(document, dict):
        return next((value for key, value in document.items() if plain_key(key) == "requests"), [document])
    return document


def _numbered(items: Any) -> list[Located]:
    """A list of messages, or of numbers, is one request."""
    is_list = isinstance(items, list) and not is_conversation(items) and not _all_numbers(items)
    return [(f"request {number}", item) for number, item in enumerate(items if is_list else [items])]


def _all_numbers(items: list[Any]) -> bool:
    return bool(items) and all(type(n) is int or (isinstance(n, Bare) and n.isdigit()) for n in items)


def _json_or_text(text: str, path: Path) -> list[Located]:
    """A file that is one JSON value is one item with no place."""
    tidy = unpasted(text)
    lines = [(number, line.strip().lstrip("\ufeff")) for number, line in enumerate(tidy.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith(_COMMENT)]
    meant_as_json = path.suffix.lower() in _JSON or bool(lines and _STARTS_AS_JSON.match(lines[0][1]))
    try:
        items = _json_items(tidy, lines, path)
        if meant_as_json or (items and all(isinstance(item, str | list | dict) for _, item in items)):
            return items
    except CaseError:
        if meant_as_json:
            raise
    # Not splitlines: U+2028 may stand inside a text.
    return [(f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _json_items(text: str, lines: Sequence[tuple[int, str]], path: Path) -> list[Located]:
    if len(lines) > 1 and lines[0][1].startswith(("{", "[", "/*")) and not _is_whole_line(lines[0][1]):
        try:
            values = [_parse(part) for part in _NEXT_TABLE.split(re.sub(r"(?m)^[ \t]*#.*", "", text))]
        except ValueError as error:
            raise CaseError(f"{path} cannot be read as JSON: {error}.") from None
        return [("", values[0] if len(values) == 1 else values)]
    items = []
    for number, line in lines[: MAX_REQUESTS + 1]:
        try:
            items.append((f"line {number}", _parse(line.rstrip(","))))
        except ValueError as error:
            reason = str(error).replace(" at line 1,", "").replace("line 1 ", "it ")
            raise CaseError(
                f"{path}, line {number}, is not JSON: {reason}. Write one request on each line, such as "
                '{"text": "Hello"}, or keep lines of plain text in a .txt file.'
            ) from None
    if len(items) == 1 and (isinstance(only := items[0][1], list) or _requests_in(only) != [only]):
        return [("", only)]
    return items


def _is_whole_line(line: str) -> bool:
    """Whether its brackets close, so that the file has a request on each line."""
    bare = re.sub(r'"(?:[^"\\]|\\.)*+"?', "", line)
    opened, closed = bare.count("{") + bare.count("["), bare.count("}") + bare.count("]")
    return opened <= closed and not line.startswith("/*")


def _parse(text: str) -> Any:
    """A tokenizer's output may be as Python printed it."""
    return parse_json(without_arrays(text) if text.lstrip().startswith("{'input_ids'") else text)


def _table_rows(text: str, path: Path) -> Iterator[Located]:
    header = text.lstrip("\n").partition("\n")[0]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=header.count)
    csv.field_size_limit(MAX_PROMPT_BYTES)
    rows = csv.DictReader(
        io.StringIO(text.lstrip("\n")), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        for row in rows:
            if None in row:
                raise csv.Error("it has more cells than the first line names")
            if cells := {name: cell for name, cell in row.items() if cell and cell.strip()}:
                yield f"line {rows.line_num}", cells
    except csv.Error as error:
        raise CaseError(
            f"{path}, line {rows.line_num}, is not CSV: {error}. Put the columns' names first, and check the quotes."
        ) from None


def _prompts(items: Sequence[Located], reader: Reader, file: Path) -> list[Prompt]:
    prompts: list[Prompt] = []
    for place, item in items:
        try:
            prompts += reader.prompts(item)
        except CaseError as error:
            raise CaseError(f"In {file}, {place}: {error}") from None
        if max(len(prompts), len(items)) > MAX_REQUESTS:
            raise CaseError(f"{file} has more requests than the limit of {MAX_REQUESTS:,}. Split it.")
    return prompts
