"""What every kind of server can be asked, and the parts of a reply that they share."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bisect_hooks.core.engine import Chat, Messages, split_chat
from bisect_hooks.core.replies import Choice, Reply, ServerDescription, Token
from bisect_hooks.core.types import Tokens
from bisect_hooks.engines.server.connection import Connection

Input = str | Messages | Chat | Tokens
TOP = 20  # tokens asked for at each step: the most that OpenAI, Ollama and a default vLLM give
TAKES_NO_IDS = "takes no token ids; give the prompt as text, with -p."
_OWN_FIELDS = ("tools", "add_generation_prompt", "continue_final_message")
IMPOSSIBLE = -80.0  # a log-probability below this stands for minus infinity


class Server(ABC):
    """Only the temperature is set, so that the server's own penalties and stop tokens stay in force."""

    description: ServerDescription

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def tokenize(self, prompt: str | Messages | Chat) -> Tokens | None:
        """The ids that the server makes of a prompt. None if it does not tell."""
        with self.connection.reading():
            ids = self._tokenize(prompt)
            return None if ids is None else tuple(int(token) for token in ids)

    def complete(self, prompt: Input, steps: int, cache: bool, scored: int = 0) -> Reply:
        """Greedy, and past end-of-text where the server takes ids. `scored` last tokens of the prompt get choices.

        Without `cache`, a server that `controls_cache` computes the whole prompt anew.
        """
        with self.connection.reading():
            reply = self._complete(prompt, steps, cache, scored)
            while is_ids(prompt) and self.description.takes_ids and 0 < len(reply.choices) < steps:
                if not is_ids(reply.tokens):
                    break
                more = self._complete((*prompt, *reply.tokens), steps - len(reply.choices), cache, 0)  # type: ignore[arg-type]
                if not more.choices:
                    break
                reply = replace(reply, choices=reply.choices + more.choices, text=reply.text + more.text)
            return replace(reply, choices=reply.choices[:steps], text=str(reply.text))

    def _tokenize(self, prompt: str | Messages | Chat) -> Sequence[int] | None:
        return None

    @abstractmethod
    def _complete(self, prompt: Input, steps: int, cache: bool, scored: int) -> Reply: ...

    def _said(self, value: object) -> str:
        """A name or version from the server, fit for a report."""
        return self.connection.without_key(str(value))[:300]


def is_ids(prompt: object) -> bool:
    return isinstance(prompt, tuple) and all(isinstance(token, int) for token in prompt)


def chat_fields(chat: Any) -> dict[str, Any]:
    """A conversation, and what else its template gets, as the OpenAI API and its usual additions take them."""
    messages, args = split_chat(chat)
    fields = {key: args.pop(key) for key in _OWN_FIELDS if key in args}
    if args:
        fields["chat_template_kwargs"] = args
    return {"messages": [_in_api_form(message) for message in messages], **fields}


def _in_api_form(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates take a call's arguments as a table, and the API as JSON text, beside an id."""
    calls = []
    for number, call in enumerate(message.get("tool_calls") or ()):
        function = dict(call.get("function") or {})
        if not isinstance(function.get("arguments"), str):
            function["arguments"] = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
        calls.append({"id": f"call{number:05}", "type": "function", **call, "function": function})
    return {**message, "tool_calls": calls} if calls else dict(message)


def count(value: Any) -> int | None:
    return None if value is None else int(value)


def choice(token: Token, logprob: Any, listed: Iterable[tuple[Token, Any]], piece: str = "") -> Choice:
    """`listed` are the likeliest tokens. JSON has no NaN, so servers write null for it."""
    top: dict[Token, float] = {}
    for name, value in listed:
        top.setdefault(name, math.nan if value is None else float(value))
    if any(math.isfinite(value) for value in top.values()):
        top = {name: value for name, value in top.items() if value > IMPOSSIBLE}
    # Parts of characters all read alike as text, so they cannot be told apart, nor known to be missing.
    clear = {name: value for name, value in top.items() if _is_clear(name)}
    rest = min(top.values(), default=None) if len(clear) == len(top) else None
    if not _is_clear(token):
        return Choice(None, clear, piece, rest)
    if logprob is not None and float(logprob) > IMPOSSIBLE:
        clear.setdefault(token, float(logprob))
    return Choice(token, clear, piece, rest)


def _is_clear(token: Token) -> bool:
    return isinstance(token, int) or (token != "" and "\ufffd" not in token)


def choices_of(entries: Iterable[Mapping[str, Any]]) -> tuple[Choice, ...]:
    """From the entries of OpenAI's `logprobs.content`, which llama-server and Ollama use too."""
    return tuple(
        choice(
            token_of(entry),
            entry.get("logprob"),
            ((token_of(other), other["logprob"]) for other in entry.get("top_logprobs") or ()),
            piece_of(entry),
        )
        for entry in entries
    )


def token_of(entry: Mapping[str, Any]) -> Token:
    if "id" in entry:
        return int(entry["id"])
    name = entry["token"]
    return int(name.removeprefix("token_id:")) if name.startswith("token_id:") else piece_of(entry)


def piece_of(entry: Mapping[str, Any]) -> str:
    if entry.get("bytes"):
        return bytes(list(entry["bytes"])).decode(errors="backslashreplace")
    name = str(entry.get("token", ""))
    return "" if name.startswith("token_id:") else name


def ending(choices: Sequence[Choice], stopped: bool) -> tuple[Choice, ...]:
    """For a server that lists its stop token. Whether the last token would have ended the text may be unknown."""
    going_on = [replace(one, stops=False) for one in choices[:-1]]
    return (*going_on, *(replace(one, stops=stopped or None) for one in choices[-1:]))
