"""mlx_lm.server: the OpenAI API with ids out, and its own way to ask for log-probabilities."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from bisect_hooks.core.replies import Choice, Reply
from bisect_hooks.engines.server import base
from bisect_hooks.engines.server.connection import Connection, Rejected
from bisect_hooks.engines.server.openai import OpenAI, reply_of

TOP = 11  # its limit


def is_mlx(connection: Connection) -> bool:
    """It has no route that says so, but it alone wants `logprobs` to be true or false for a plain prompt."""
    try:
        connection.ask("/v1/completions", {"prompt": "a", "max_tokens": 1, "logprobs": 1})
    except Rejected as error:
        return "logprobs must be of type bool" in str(error)
    return False


class MlxServer(OpenAI):
    """Without a name it answers with the model that it was started with. It would load any other that it lists."""

    def __init__(self, connection: Connection, model: str | None) -> None:
        super().__init__(connection, model)
        self.description = replace(self.description, kind="mlx_lm.server", inside={"engine": "mlx"})

    def _complete(self, prompt: base.Input, steps: int, cache: bool, scored: int) -> Reply:
        if base.is_ids(prompt):
            raise self.connection.refusal(base.TAKES_NO_IDS)
        answer = self._ask(prompt, steps, 0, {"logprobs": True, "top_logprobs": TOP})
        reply, stopped = reply_of(answer), answer["choices"][0].get("finish_reason") == "stop"
        return replace(reply, choices=base.ending([_likeliest(one) for one in reply.choices], stopped))


def _likeliest(listed: Choice) -> Choice:
    """Beside a list, the entry's own id is not the chosen token. The list comes after penalties, so its best is.

    It gets no piece, so that no prompt is ever continued with it: mlx-lm 0.32.2 stops serving for good when a prompt
    is exactly an earlier prompt with its answer.
    """
    top: dict[Any, float] = listed.top
    return Choice(min(top, key=lambda id: (-top[id], id)), top, rest=listed.rest, seen=False)
