"""SGLang, through its own /generate."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bisect_hooks.core.replies import Choice, Reply
from bisect_hooks.engines.server import base
from bisect_hooks.engines.server.connection import Connection
from bisect_hooks.engines.server.formats import rounding_of
from bisect_hooks.engines.server.openai import Tokenizing, reply_of


class Sglang(Tokenizing):
    def __init__(self, connection: Connection, model: str | None, info: Mapping[str, Any]) -> None:
        super().__init__(connection, model)
        # Quantisation that it finds in the checkpoint is not listed, and goes with 16-bit types only.
        unquantised = "float32" if info.get("dtype") == "float32" else None
        self.description = replace(
            self.description,
            kind="SGLang",
            versions={"sglang": self._said(info["version"])} if "version" in info else {},
            rounding=rounding_of(self._said(info.get("quantization") or unquantised)),
            takes_ids=True,
            controls_cache=True,
            inside={"engine": "sglang"},
        )

    def _complete(self, prompt: base.Input, steps: int, cache: bool, scored: int) -> Reply:
        salt = {} if cache else {"cache_salt": secrets.token_hex(16)}
        if not base.is_ids(prompt):
            return reply_of(self._ask_for_most(prompt, steps, salt))
        body = {
            "input_ids": prompt,
            "sampling_params": {"temperature": 0, "max_new_tokens": steps},
            "return_logprob": True,
            "top_logprobs_num": base.TOP,
            "logprob_start_len": len(prompt) - scored - 1 if scored else -1,
        }
        answer = self.connection.ask("/generate", body | salt)
        meta = answer["meta_info"]
        stopped = isinstance((meta.get("finish_reason") or {}).get("matched"), int)
        return Reply(
            base.ending(_choices(meta, "output"), stopped),
            answer.get("text") or "",
            base.count(meta.get("prompt_tokens")),
            base.count(meta.get("cached_tokens")),
            _choices(meta, "input")[-scored:] if scored else (),
        )


def _choices(meta: Mapping[str, Any], part: str) -> tuple[Choice, ...]:
    """Each entry is a log-probability, an id and a text."""
    return tuple(
        base.choice(int(own[1]), own[0], ((int(entry[1]), entry[0]) for entry in top or ()))
        for own, top in zip(meta[f"{part}_token_logprobs"], meta[f"{part}_top_logprobs"], strict=True)
    )
