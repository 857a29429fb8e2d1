"""Ollama, through its own API: on /v1/completions it would put a plain prompt into the chat template."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from bisect_hooks.core.engine import split_chat
from bisect_hooks.core.replies import Reply, ServerDescription
from bisect_hooks.core.types import Note
from bisect_hooks.engines.server import base
from bisect_hooks.engines.server.base import Input, Server
from bisect_hooks.engines.server.connection import Connection
from bisect_hooks.engines.server.formats import rounding_of


class Ollama(Server):
    def __init__(self, connection: Connection, model: str, version: str) -> None:
        super().__init__(connection)
        shown = connection.ask("/api/show", {"model": model})
        self._model, self._options, notes = model, {"temperature": 0}, []
        if "repeat_penalty" not in (shown.get("parameters") or ""):
            self._options["repeat_penalty"] = 1
            message = "The Modelfile sets no repeat_penalty, so Ollama's own default for it was switched off."
            notes.append(Note("sampling", message))
        name = model if re.fullmatch(r"[\w./:-]+", model) else "NAME"
        self.description = ServerDescription(
            "Ollama",
            {"ollama": self._said(version)},
            self._said(model),
            rounding_of(self._said((shown.get("details") or {}).get("quantization_level"))),
            inside={"engine": "llamacpp", "model": f"ollama:{self._said(name)}"},
            notes=tuple(notes),
        )

    def _complete(self, prompt: Input, steps: int, cache: bool, scored: int) -> Reply:
        body: dict[str, Any] = {
            "model": self._model,
            "stream": False,
            "logprobs": True,
            "top_logprobs": base.TOP,
            "options": {**self._options, "num_predict": steps},
        }
        if base.is_ids(prompt):
            raise self.connection.refusal(base.TAKES_NO_IDS)
        if isinstance(prompt, str):
            answer = self.connection.ask("/api/generate", {**body, "prompt": prompt, "raw": True})
            text = answer["response"]
        else:
            answer = self.connection.ask("/api/chat", body | _chat_fields(prompt))
            text = answer["message"].get("content") or ""
        reply = Reply(
            base.choices_of(answer.get("logprobs") or ()), text, base.count(answer.get("prompt_eval_count"))
        )
        made = int(answer.get("eval_count") or 0) - (answer.get("done_reason") == "stop")
        too_old = bool(text) and "logprobs" not in answer
        if too_old or len(reply.choices) >= made:
            return reply
        # Tokens that make no whole character are left out, and then the others' places are unknown.
        fewer = min(len(reply.choices), steps * 3 // 4)
        return self._complete(prompt, fewer, cache, 0) if fewer else replace(reply, choices=(), text="")


def _chat_fields(chat: Any) -> dict[str, Any]:
    """Of what a template may get, Ollama takes the tools, and whether to think. The tokens tell if more was needed."""
    messages, args = split_chat(chat)
    names = {"tools": "tools", "enable_thinking": "think"}
    return {"messages": list(messages), **{names[key]: args[key] for key in names if key in args}}
