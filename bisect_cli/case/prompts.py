"""Reads and checks prompts: from options, from a `--prompts` file, and from a case file's `requests`."""

from __future__ import annotations

import dataclasses
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bisect_cli.case.documents import parse_json, read_document, unpasted
from bisect_cli.case.files import MAX_PROMPT_BYTES, STDIN, read_lines, read_text
from bisect_cli.case.paths import absolute
from bisect_cli.case.types import Prompt
from bisect_cli.case.values import as_int, as_text, plain_key, shown, suggestion
from bisect_cli.errors import CaseError

MAX_REQUESTS = 100_000
MAX_PROMPT_TOKENS = 1 << 21
MAX_TOKEN_ID = (1 << 31) - 1

_KINDS = ("text", "messages", "token_ids", "length", "file")
_KEYS = (*_KINDS, "batch", "series")
_SPELLINGS = {"prompt": "text", "input_ids": "token_ids", "prompt_length": "length", "prompt_file": "file"}


def input_path(text: Any, base: Path) -> Path:
    return STDIN if str(text) == "-" else absolute(as_text("A file's name", text), base)


def token_ids(value: Any) -> tuple[int, ...]:
    """Ids as a list, or as pasted: `1,2,3`, `1 2 3`, `[1, 2, 3]`, `tensor([[1, 2, 3]])`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        inner = re.sub(r"^\w+(?=\()|,\s*(dtype|device)=[^,)]*", "", value.strip()).strip("[]() \t\r\n,")
        value = re.split(r"\s*[,;]\s*|\s+", inner) if inner else []
        for word in value:
            if not re.fullmatch(r"[0-9]{1,10}", word):
                raise CaseError(
                    f"Token ids are whole numbers from 0, such as 1,2,3, and {shown(word)} is not one."
                )
    if not isinstance(value, list | tuple):
        value = [value]
    if len(value) == 1 and isinstance(value[0], list):  # a batch of one, as tokenizers return it
        value = value[0]
    if not 0 < len(value) <= MAX_PROMPT_TOKENS:
        raise CaseError(f"A prompt needs from 1 to {MAX_PROMPT_TOKENS:,} token ids, such as 1,2,3.")
    return tuple(as_int("A token id", item, 0, MAX_TOKEN_ID) for item in value)


def prompt_from(item: Any, file: Path | None = None) -> Prompt:
    """One request: a text, a list of ids or of messages, or a table. `file` is where it was written."""
    if isinstance(item, str):
        item = {"text": item}
    elif isinstance(item, list | tuple) or hasattr(item, "tolist"):
        item = {"messages" if len(item) and isinstance(item[0], Mapping) else "token_ids": item}
    if not isinstance(item, Mapping):
        raise CaseError(f'A request is a table such as {{"text": "Hello"}}, not {shown(item)}.')
    fields = _fields(item)
    kinds = [kind for kind in _KINDS if kind in fields]
    if len(kinds) != 1:
        has = " and ".join(kinds) or "none"
        raise CaseError(f"A request needs exactly one of text, messages and token_ids. This one has {has}.")
    kind, value = kinds[0], fields[kinds[0]]
    groups: dict[str, Any] = {
        key: unicodedata.normalize("NFKC", as_text(key, fields[key])).strip() or None
        for key in _KEYS[-2:]
        if key in fields
    }
    if kind == "token_ids":
        return Prompt(token_ids=token_ids(value), **groups)
    if kind == "length":
        return Prompt(length=as_int("The prompt's length", value, 1, MAX_PROMPT_TOKENS), **groups)
    if kind == "messages":
        return Prompt(messages=_messages(value), **groups)
    if kind == "file":
        value = read_text(_beside(value, file), MAX_PROMPT_BYTES)
    return Prompt(text=_text(value), **groups)


def prompts_from(items: Any, file: Path) -> list[Prompt]:
    """A list of requests in a file, or the name of a file that holds them."""
    if isinstance(items, str) and items.lower().endswith((".jsonl", ".ndjson")):
        return read_prompts(_beside(items, file))
    items = items if isinstance(items, list) else [items]
    return _located(((f"request {number}", item) for number, item in enumerate(items)), file)


def read_prompts(path: Path) -> list[Prompt]:
    """A `--prompts` file: JSON Lines, a JSON list, or the `requests` of a case file."""
    if path.suffix.lower() in (".toml", ".yaml", ".yml", ".jsonc", ".json5"):
        prompts = prompts_from(_requests_in(read_document(path)), path)
    else:
        text = unpasted(read_lines(path, MAX_PROMPT_BYTES))
        whole = _as_one_document(text)
        prompts = _located(_lines(text, path), path) if whole is None else prompts_from(whole, path)
    if not prompts:
        raise CaseError(f'{path} holds no requests. Write one on each line, such as {{"text": "Hello"}}.')
    return prompts


def as_chat(prompts: Sequence[Prompt]) -> list[Prompt]:
    if not any(prompt.text or prompt.messages for prompt in prompts):
        raise CaseError(
            "--chat puts a text into the model's chat template, and no prompt is a text. Add -p TEXT."
        )
    return [
        dataclasses.replace(prompt, text=None, messages=({"role": "user", "content": prompt.text},))
        if prompt.text
        else prompt
        for prompt in prompts
    ]


def check_batches(prompts: Sequence[Prompt]) -> None:
    series: dict[str, str | None] = {}
    for prompt in prompts:
        if prompt.batch is not None and series.setdefault(prompt.batch, prompt.series) != prompt.series:
            raise CaseError(
                f"The requests of batch {shown(prompt.batch)} name different series, but a batch runs at once "
                "on one engine. Give them all the same series, or split the batch."
            )


def _beside(name: Any, file: Path | None) -> Path:
    if file is None:
        return input_path(name, Path.cwd())
    path = absolute(as_text("file", name), file.parent)
    if path.exists() and not path.is_file():  # a device or a pipe would hang the command
        raise CaseError(f"{path} is not a plain file.")
    return path


def _fields(item: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for written, value in item.items():
        key = _SPELLINGS.get(plain_key(written), plain_key(written))
        if key in _KEYS:
            if value is not None and fields.setdefault(key, value) is not value:
                raise CaseError(f"This request gives its {key} twice. Keep one.")
        elif key in ("steps", "chat"):
            raise CaseError(f"{key} holds for the whole run, not for one request. Use --{key}.")
        # Other keys, such as a data set's `id`, are passed over, unless they look like a slip.
        elif hint := suggestion(key, _KEYS, 0.75):
            raise CaseError(f"A request has no key {shown(written)}.{hint}")
    return fields


def _text(value: Any) -> str:
    text = as_text("A prompt", value)
    if not text:
        raise CaseError("A prompt is empty. Give some text, or --token-ids for a special token alone.")
    if re.search("[\ud800-\udfff]", text):
        raise CaseError("A prompt is not valid Unicode. Save it in a file as UTF-8, and use --prompt-file.")
    return text


def _messages(value: Any) -> tuple[Mapping[str, Any], ...]:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(m, Mapping) for m in value):
        raise CaseError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    messages = [{plain_key(key): item for key, item in message.items()} for message in value]
    for message in messages:
        if not isinstance(message.get("role"), str) or not {"content", "tool_calls"} & set(message):
            raise CaseError(
                'Each message needs a role and content, as in {"role": "user", "content": "Hello"}.'
            )
        message["role"] = message["role"].strip().lower()
    return tuple(json.loads(_text(json.dumps(messages, default=str, ensure_ascii=False))))


def _requests_in(document: Any) -> Any:
    if isinstance(document, dict):
        return next((value for key, value in document.items() if plain_key(key) == "requests"), [document])
    return document


def _as_one_document(text: str) -> Any:
    """The requests of a file that is one JSON value over several lines, or one list. None for JSON Lines."""
    lines = (line.strip() for line in re.findall(r"(?m)^(?!\s*(?:#|//)).*\S.*", text[: 1 << 16]))
    first = next(lines, "")
    if re.match(r'\[\s*(\{|"|\[|$)|\{\s*(//|/\*|$)', first) or re.search(r'(?i)"requests"\s*:', text):
        try:
            return _requests_in(parse_json(text))
        except ValueError:
            pass  # read as lines, which names the one at fault
    return None


def _lines(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):  # not splitlines: U+2028 may stand inside a text
        line = line.strip().lstrip("\ufeff").rstrip(",")
        if line and not line.startswith(("#", "//")):
            try:
                yield f"line {number}", parse_json(line)
            except ValueError as error:
                reason = re.sub(r"(at )?line 1,? ", "", str(error))
                raise CaseError(
                    f"{path}, line {number}, is not JSON: {reason}. Write one request on each line, such as "
                    '{"text": "Hello"}, or give plain text with --prompt-file.'
                ) from None


def _located(items: Iterator[tuple[str, Any]], file: Path) -> list[Prompt]:
    prompts: list[Prompt] = []
    for place, item in items:
        if len(prompts) == MAX_REQUESTS:
            raise CaseError(f"{file} has more requests than the limit of {MAX_REQUESTS:,}. Split it.")
        try:
            prompts.append(prompt_from(item, file))
        except CaseError as error:
            raise CaseError(f"In {file}, {place}: {error}") from None
    return prompts
