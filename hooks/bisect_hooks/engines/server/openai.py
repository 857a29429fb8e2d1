"""The OpenAI API with nothing added: text in, and tokens as text out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from bisect_hooks.core.engine import Chat, Messages
from bisect_hooks.core.replies import Choice, Reply, ServerDescription
from bisect_hooks.engines.server import base
from bisect_hooks.engines.server.base import Input, Server
from bisect_hooks.engines.server.connection import Connection, Rejected

_BESIDE_THE_TEXT = ("reasoning", "reasoning_content", "tool_calls")


class OpenAI(Server):
    def __init__(self, connection: Connection, model: str | None) -> None:
        super().__init__(connection)
        self._named = {"model": model} if model else {}
        self._tops: tuple[int, ...] = (base.TOP, 5, 0)  # servers allow different numbers, and some none
        self.description = ServerDescription("the server", model=model and self._said(model))

    def _complete(self, prompt: Input, steps: int, cache: bool, scored: int) -> Reply:
        return reply_of(self._ask_for_most(prompt, steps, {}))

    def _ask_for_most(self, prompt: Input, steps: int, more: Mapping[str, Any], scored: bool = False) -> Any:
        """With as many likely tokens a step as the server allows, and if `scored`, for the prompt too."""

        def ask(top: int) -> Any:
            answer = self._ask(prompt, steps, top, {**more, **({"prompt_logprobs": top} if scored else {})})
            self._tops = (top,)
            return answer

        *first, fewest = self._tops
        for top in first:
            with suppress(Rejected):
                return ask(top)
        return ask(fewest)

    def _ask(self, prompt: Input, steps: int, top: int, more: Mapping[str, Any]) -> Any:
        body: dict[str, Any] = {**self._named, "max_tokens": steps, "temperature": 0}
        if isinstance(prompt, str) or base.is_ids(prompt):
            body |= {"prompt": prompt, **({"logprobs": top} if top else {})}
            return self.connection.ask("/v1/completions", body | dict(more))
        body |= {**base.chat_fields(prompt), **({"logprobs": True, "top_logprobs": top} if top else {})}
        return self.connection.ask("/v1/chat/completions", body | dict(more))


class Tokenizing(OpenAI):
    """With the /tokenize route that vLLM and SGLang both add."""

    def _tokenize(self, prompt: str | Messages | Chat) -> Sequence[int] | None:
        asked = {"prompt": prompt} if isinstance(prompt, str) else base.chat_fields(prompt)
        answer = self.connection.ask_if_offered("/tokenize", {**self._named, **asked})
        return answer and answer["tokens"]


def reply_of(answer: Mapping[str, Any]) -> Reply:
    first, usage = answer["choices"][0], answer.get("usage") or {}
    choices = _choices(first.get("logprobs") or {})
    message = first.get("message") or {"content": first["text"]}
    text = message.get("content") or ""
    # Beyond a stop token, tokens that are counted and not listed (thoughts, say) leave the others' places unknown.
    unlisted = (base.count(usage.get("completion_tokens")) or 0) - len(choices)
    partial = unlisted > 1 if choices else any(message.get(key) for key in _BESIDE_THE_TEXT)
    if partial:
        choices, text = (), ""
    return Reply(
        choices,
        text,
        base.count(usage.get("prompt_tokens")) or None,
        base.count((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
    )


def _choices(logprobs: Mapping[str, Any]) -> tuple[Choice, ...]:
    if "tokens" not in logprobs:
        return base.choices_of(logprobs.get("content") or ())
    # The older form, of /v1/completions.
    tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
    return base.choices_of(
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": name, "logprob": value} for name, value in (top or {}).items()],
        }
        for token, logprob, top in zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
    )
