"""From one request, as an API or a data set has it, to prompts. It goes by shape, not by which API it is."""

from __future__ import annotations

import functools
import itertools
import re
import shlex
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisect_cli.case import chats, media
from bisect_cli.case.attachments import with_own_media
from bisect_cli.case.documents import Bare, parse_json
from bisect_cli.case.fields import is_setting, sort_unused
from bisect_cli.case.files import MAX_PROMPT_BYTES, read_text
from bisect_cli.case.ids import MAX_PROMPT_TOKENS, id_rows, without_arrays
from bisect_cli.case.paths import input_path
from bisect_cli.case.types import Prompt
from bisect_cli.case.values import as_bool, as_int, as_text, plain_key, shown, suggestion
from bisect_cli.errors import CaseError

_IDS = ("token_ids", "input_ids", "prompt_token_ids")
_MESSAGES = ("messages", "conversations", "conversation", "contents")
_LENGTHS = ("length", "prompt_length")
_FILES = ("file", "prompt_file")
_QUERIES = ("query", "queries", "text_1")
# What a query is scored with.
_DOCUMENTS = ("documents", "texts", "document", "passages", "passage", "text_2")
# The fields that hold a prompt. A later row counts only if the request has none of an earlier one.
_PROMPT_FIELDS = (
    ("text", "prompt", "inputs", *_MESSAGES, *_IDS),
    ("input", "instruction", "question", "problem", *_QUERIES),
    (*_LENGTHS, *_FILES),
)
_PLACES = ("batch", "series")
_SPELLINGS = {
    "system_prompt": "system",
    "system_instruction": "system",
    "instructions": "system",
    "functions": "tools",
}
_MAKE_A_CHAT = ("system", "tools", "chat_template_kwargs", "add_generation_prompt")
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "anthropic_version")


class Reader:
    """Reads the requests of one file, or with no file those of the command line. `field` is `--field`."""

    def __init__(self, file: Path | None = None, field: str | None = None, guess: bool = True) -> None:
        self._file, self._field, self._guess = file, field, guess
        self._chosen: set[str] = set()  # the fields that have held a prompt so far
        self._guessed = False  # whether one of them was chosen only for being the sole candidate

    def prompts(self, item: Any) -> list[Prompt]:
        """A request is a text, a list of ids, messages or texts, or a table. It may hold several prompts."""
        if isinstance(item, Mapping):
            return self._from_table(_fields(item), {})
        if isinstance(item, str | list | tuple) or hasattr(item, "tolist"):
            return self._from_value("text", item, {})
        raise CaseError(f'A request is a table such as {{"text": "Hello"}}, not {shown(item)}.')

    def _from_table(self, fields: dict[str, Any], around: Mapping[str, Any]) -> list[Prompt]:
        """`around` has the fields of the table that wraps this one, as a batch file's line wraps its body."""
        if self._field and (named := _take(fields, self._field)):
            return self._from_value(*named, {**around, **fields})
        known = _known_fields(fields)
        wrappers = [key for key, value in fields.items() if _wrapped(value, self._field)]
        if len(wrappers) == 1 and (not known or (self._field and self._file)):
            inner = _wrapped(fields.pop(wrappers[0]), self._field)
            return [prompt for body in inner for prompt in self._from_table(body, {**around, **fields})]
        if not known and not self._field and any(fields.get(key) for key in media.FIELDS):
            return self._from_value("text", "", {**around, **fields})  # any other field is rather its label
        key = self._choose(fields, known)
        for option in ("steps", "chat"):
            if option in fields and key != option:
                raise CaseError(
                    f"{option} holds for the whole run, not one request. Use --{option}, or pass it over by --field."
                )
        return self._from_value(key, fields.pop(key), {**around, **fields})

    def _choose(self, fields: Mapping[str, Any], known: list[str]) -> str:
        candidates = known or [key for key in fields if _could_be_prompt(key, fields[key])]
        if self._field and self._file:
            has = ", ".join(key[:40] for key in list(fields)[:20]) or "none"
            raise CaseError(f"This request has no field {shown(self._field)}. Its fields are: {has}.")
        if not candidates:
            raise CaseError("This request has no prompt. Give it text, messages or token_ids.")
        self._chosen.add(candidates[0])
        self._guessed |= not known
        # A guess that differs from row to row would take a row's answer for its missing question.
        unsure = (not known and not self._guess) or (self._guessed and len(self._chosen) > 1)
        if len(candidates) > 1 or unsure:
            names = candidates[:20] if len(candidates) > 1 else sorted(self._chosen)
            raise CaseError(
                f"A request needs exactly one prompt, and it could be in {' or '.join(n[:40] for n in names)}. "
                f"Choose with --field, as in --field {shlex.quote(names[0][:40])}"
            )
        return candidates[0]

    def _from_value(self, key: str, value: Any, fields: dict[str, Any]) -> list[Prompt]:
        """`fields` are the request's other fields. Each that is used is taken out, and the rest are listed."""
        chats.refuse_unread(fields)
        if key in _IDS and isinstance(value, str) and value.lstrip().startswith("{"):
            value = _printed_table(value)
        if isinstance(value, Mapping) and not chats.is_message(value):
            return Reader(self._file)._from_table(_fields(value), fields)
        batch, series = (_place(name, fields) for name in _PLACES)
        files = list(media.take_fields(fields))
        prompts = [Prompt(text="")] if files and value == "" else list(self._bare_prompts(key, value, fields))
        if seconds := _second_texts(key, fields):
            prompts = _pairs(prompts, seconds)
        elif _is_chat(prompts, fields):
            prompts = _as_chats(prompts, fields)
        unapplied, passed_over = sort_unused(fields)
        base = self._file.parent if self._file else Path.cwd()
        return [
            replace(
                with_own_media(prompt, files, base),
                batch=batch,
                series=series,
                unapplied=unapplied,
                passed_over=passed_over,
            )
            for prompt in prompts
        ]

    def _bare_prompts(self, key: str, value: Any, fields: dict[str, Any]) -> Iterator[Prompt]:
        if key in _LENGTHS:
            yield Prompt(length=as_int("The prompt's length", value, 1, MAX_PROMPT_TOKENS))
        elif key in _FILES:
            yield Prompt(text=_text(read_text(input_path(value, self._file), MAX_PROMPT_BYTES)))
        elif key in _IDS or _holds_ids(value):
            yield from (Prompt(token_ids=row) for row in id_rows(value, fields.pop("attention_mask", None)))
        elif isinstance(value, list | tuple) and value and all(map(chats.is_conversation, value)):
            yield from (Prompt(messages=chats.messages_from(each)) for each in value)
        elif chats.is_message(value):
            yield Prompt(messages=chats.messages_from([value]))
        elif key in _MESSAGES or (
            isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
        ):
            yield Prompt(messages=chats.messages_from(value))
        else:
            texts = value if isinstance(value, list | tuple) else [value]
            yield from (Prompt(text=_text(text)) for text in texts or [""])


def as_request(prompt: Prompt) -> dict[str, Any]:
    """The shortest request that is read as this prompt."""
    names = ("text", "messages", "token_ids", "length", *_PLACES)
    request = {name: getattr(prompt, name) for name in names if getattr(prompt, name) is not None}
    if prompt.pair is not None:
        request["text_pair"] = prompt.pair
    for each in prompt.media:
        request.setdefault(each.kind, []).append(each.path)
    for key, value in (prompt.template_args or {}).items() if prompt.messages else ():
        if key in chats.TEMPLATE_FIELDS and value is not None:
            request[key] = value
        else:
            request.setdefault("chat_template_kwargs", {})[key] = value
    return request


def _fields(item: Mapping[str, Any]) -> dict[str, Any]:
    pairs = list(item.items())
    extra = item.get("extra_body")  # where OpenAI's client takes a server's own fields
    if isinstance(extra, Mapping):
        pairs = [(key, value) for key, value in pairs if key != "extra_body"] + list(extra.items())
    fields: dict[str, Any] = {}
    for written, value in pairs:
        if value is None:
            continue
        key = _key(written)
        if fields.setdefault(key, value) is not value:
            raise CaseError(f"This request gives its {key[:60]} twice. Keep one.")
    return fields


@functools.lru_cache(maxsize=1024)  # the rows of a file have the same few
def _key(written: object) -> str:
    key = _SPELLINGS.get(plain_key(written), plain_key(written))
    for place in _PLACES:
        if key != place and (sorted(key) == sorted(place) or suggestion(key, [place], 0.85)):
            raise CaseError(f"A request has no key {shown(written)}. Did you mean {place}?")
    return key


def _known_fields(fields: Mapping[str, Any]) -> list[str]:
    for row in _PROMPT_FIELDS:
        if present := [key for key in fields if key in row]:
            filled = [key for key in present if not (isinstance(fields[key], str | list) and not fields[key])]
            return filled or present[:1]
    return []


def _could_be_prompt(key: str, value: Any) -> bool:
    if chats.is_conversation(value):
        return True
    return key not in _PLACES and not is_setting(key) and isinstance(value, str | list) and bool(value)


def _take(fields: dict[str, Any], path: str) -> tuple[str, Any] | None:
    """Takes out the field that `--field` names. `turns.0` and `doc.question` reach inside one."""
    first, *steps = [plain_key(path)] if plain_key(path) in fields else map(plain_key, path.split("."))
    first = _SPELLINGS.get(first, first)
    value = fields.get(first)
    for step in steps:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict):
            return None
        value = {plain_key(key): item for key, item in value.items()}.get(step)
    if value is None:
        return None
    del fields[first]
    return (steps[-1] if steps else first), value


def _wrapped(value: Any, field: str | None) -> list[dict[str, Any]]:
    """The requests that a field holds: a table, a list of them, or one as JSON text, as logs keep it."""
    if isinstance(value, str) and re.match(r'\{\s*"', value):
        try:
            value = parse_json(value)
        except ValueError:
            return []
    tables = value if isinstance(value, list) else [value]
    if not tables or not all(isinstance(table, Mapping) for table in tables) or chats.is_conversation(tables):
        return []
    keys = set(map(plain_key, tables[0]))
    wanted = {plain_key(field.partition(".")[0])} if field else {*_PROMPT_FIELDS[0], *_PROMPT_FIELDS[1]}
    if keys & wanted or any(
        _wrapped(inner, field) for inner in tables[0].values() if isinstance(inner, dict)
    ):
        return [_fields(table) for table in tables]
    return []


def _printed_table(text: str) -> Any:
    try:
        return parse_json(without_arrays(text))
    except ValueError:
        raise CaseError("These token ids cannot be read. Print them with input_ids.tolist().") from None


def _holds_ids(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return hasattr(value, "tolist") and not isinstance(value, str)
    first = value[0] if value else None
    return (
        isinstance(first, int | float) or (isinstance(first, Bare) and first.isdigit()) or _holds_ids(first)
    )


def _place(name: str, fields: dict[str, Any]) -> str | None:
    return unicodedata.normalize("NFKC", as_text(name, fields.pop(name, ""))).strip() or None


def _text(value: Any) -> str:
    text = as_text("A prompt", value)
    if not text:
        raise CaseError("A prompt is empty. Give some text, or --token-ids for a special token alone.")
    return chats.require_unicode(text)


def _second_texts(key: str, fields: dict[str, Any]) -> list[str]:
    """What a reranker scores the prompt with."""
    names = ("text_pair", *(_DOCUMENTS if key in _QUERIES else ()))
    value: Any = next((fields.pop(name) for name in names if fields.get(name)), [])
    items = value if isinstance(value, list | tuple) else [value]
    return [_text(item.get("text", item) if isinstance(item, Mapping) else item) for item in items]


def _pairs(prompts: list[Prompt], seconds: list[str]) -> list[Prompt]:
    if any(prompt.text is None for prompt in prompts) or len(prompts) not in (1, len(seconds)):
        raise CaseError(
            "Pairs need one first text for all the second ones, or one for each. Check the lists."
        )
    return [replace(prompt, pair=second) for prompt, second in zip(itertools.cycle(prompts), seconds)]


def _is_chat(prompts: list[Prompt], fields: dict[str, Any]) -> bool:
    if prompts[0].text is None:
        return prompts[0].messages is not None
    if "raw" in fields:  # Ollama's word for "no template"
        return not as_bool("raw", fields.pop("raw"))
    return any(key in fields and fields[key] not in ("", [], {}) for key in _MAKE_A_CHAT)


def _as_chats(prompts: list[Prompt], fields: dict[str, Any]) -> list[Prompt]:
    is_anthropic = "max_tokens" in fields and any(key in fields for key in _ANTHROPIC_FIELDS)
    system = fields.pop("system", None)
    given = {
        key: fields.pop(key) for key in (*chats.TEMPLATE_FIELDS, "chat_template_kwargs") if key in fields
    }
    found = []
    for prompt in prompts:
        first = (chats.system_message(system),) if system else ()
        messages = (*first, *(prompt.messages or [{"role": "user", "content": prompt.text}]))
        # Anthropic's API goes on with a last message of the assistant's.
        goes_on = (
            is_anthropic and messages[-1]["role"] == "assistant" and "add_generation_prompt" not in given
        )
        args = chats.template_args({"continue_final_message": goes_on, **given})
        found.append(Prompt(messages=messages, template_args=args))
    return found
