"""vLLM: the OpenAI API with ids, the prompt's log-probabilities, a tokenize route and a salt for the cache."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bisect_hooks.core.replies import Choice, Reply
from bisect_hooks.engines.server import base
from bisect_hooks.engines.server.connection import Connection
from bisect_hooks.engines.server.openai import Tokenizing, reply_of


class Vllm(Tokenizing):
    def __init__(self, connection: Connection, model: str | None) -> None:
        super().__init__(connection, model)
        version = (connection.ask_if_offered("/version") or {}).get("version")
        self.description = replace(
            self.description,
            kind="vLLM",
            versions={"vllm": self._said(version)} if version else {},
            takes_ids=True,
            controls_cache=True,
            inside={"engine": "vllm"},
        )

    def _complete(self, prompt: Any, steps: int, cache: bool, scored: int) -> Reply:
        more: dict[str, Any] = {"return_tokens_as_token_ids": True}
        if not cache:
            more["cache_salt"] = secrets.token_hex(16)
        answer = self._ask_for_most(prompt, steps, more, bool(scored))
        first, reply = answer["choices"][0], reply_of(answer)
        # A stop string ends the text too, and `stop_reason` then holds it.
        stopped = first.get("finish_reason") == "stop" and not isinstance(first.get("stop_reason"), str)
        reply = replace(reply, choices=base.ending(reply.choices, stopped))
        if not scored:
            return reply
        listed = (first.get("prompt_logprobs") or [])[-scored:]
        return replace(reply, prompt_choices=tuple(map(_prompt_choice, prompt[-scored:], listed)))


def _prompt_choice(token: Any, listed: Mapping[str, Any]) -> Choice:
    """The prompt's own token is listed too, whatever its rank."""
    ranked = sorted(listed.items(), key=lambda item: item[1]["rank"])
    top = [(int(id), entry["logprob"]) for n, (id, entry) in enumerate(ranked, 1) if entry["rank"] <= n]
    return base.choice(token, listed[str(token)]["logprob"], top)
