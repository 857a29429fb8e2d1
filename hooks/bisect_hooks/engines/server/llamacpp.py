"""llama-server, through its own /completion."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bisect_hooks.core.engine import Chat, Messages
from bisect_hooks.core.replies import Choice, Reply, Rounding, ServerDescription
from bisect_hooks.engines.server import base
from bisect_hooks.engines.server.base import Input, Server
from bisect_hooks.engines.server.connection import REJECTED, Connection, Rejected
from bisect_hooks.engines.server.formats import ggml_rounding, rounding_of

_Q8_BITS = 8.5  # for each weight, with its share of a scale


class LlamaServer(Server):
    def __init__(self, connection: Connection, card: Mapping[str, Any], props: Mapping[str, Any]) -> None:
        super().__init__(connection)
        self._named, path = {"model": card["id"]}, self._said(props.get("model_path", ""))
        self.description = ServerDescription(
            "llama-server",
            {"llama.cpp": self._said(props["build_info"])} if "build_info" in props else {},
            self._said(card["id"]),
            _rounding(card.get("meta") or {}, path),
            takes_ids=True,
            controls_cache=True,
            inside={
                "engine": "llamacpp",
                "model": path if re.fullmatch(r"[\w./\\:@+ -]+\.gguf", path) else "MODEL.gguf",
            },
        )

    def _tokenize(self, prompt: str | Messages | Chat) -> Sequence[int]:
        if not isinstance(prompt, str):
            prompt = self.connection.ask("/apply-template", self._named | base.chat_fields(prompt))["prompt"]
        body = {**self._named, "content": prompt, "add_special": True}
        return self.connection.ask("/tokenize", body)["tokens"]

    def _complete(self, prompt: Input, steps: int, cache: bool, scored: int) -> Reply:
        ids: Any = prompt if base.is_ids(prompt) else self._tokenize(prompt)  # type: ignore[arg-type]
        answer = self._ask_if_whole(ids, steps, cache)
        if answer and len(answer.get("completion_probabilities") or ()) == len(answer["tokens"]):
            return _reply(answer)
        # Where a token holds part of a character, its probabilities are left out, or the whole request fails.
        replies: list[Reply] = []
        for step in range(steps):
            replies.append(self._one_step(ids, cache or step > 0))
            ids = (*ids, replies[-1].choices[0].token)
        choices = tuple(reply.choices[0] for reply in replies)
        return replace(replies[0], choices=choices, text="".join(one.piece for one in choices))

    def _one_step(self, ids: Sequence[int], cache: bool) -> Reply:
        answer = self._ask_if_whole(ids, 1, cache)
        if answer and answer.get("completion_probabilities"):
            return _reply(answer)
        # The probabilities are those before any bias, so a whole letter is forced in the token's place.
        reply = _reply(self.connection.ask("/completion", self._body(ids, 1, cache) | self._forcing_a_letter))
        top = reply.choices[0].top
        token = int(answer["tokens"][0]) if answer else max(top, key=top.__getitem__)
        return replace(
            reply, choices=(Choice(token, top, "\ufffd", reply.choices[0].rest, seen=bool(answer)),)
        )

    @functools.cached_property
    def _forcing_a_letter(self) -> dict[str, Any]:
        letter = self.connection.ask("/tokenize", {**self._named, "content": "a"})["tokens"][-1]
        return {"logit_bias": [[letter, 1000]]}

    def _ask_if_whole(self, ids: Sequence[int], steps: int, cache: bool) -> Any:
        try:
            return self.connection.ask("/completion", self._body(ids, steps, cache), (*REJECTED, 500))
        except Rejected as error:
            if "parse" not in str(error):
                raise
            return None

    def _body(self, ids: Sequence[int], steps: int, cache: bool) -> dict[str, Any]:
        return {
            **self._named,
            "prompt": ids,
            "n_predict": steps,
            "temperature": 0,
            "n_probs": base.TOP,
            "return_tokens": True,
            "cache_prompt": cache,
        }


def _reply(answer: Mapping[str, Any]) -> Reply:
    return Reply(
        base.ending(base.choices_of(answer["completion_probabilities"]), answer.get("stop_type") == "eos"),
        answer["content"],
        base.count(answer.get("tokens_evaluated")),
        base.count((answer.get("timings") or {}).get("cache_n")),
    )


def _rounding(meta: Mapping[str, Any], path: str) -> Rounding | None:
    """The server gives no type, but its model's size in bytes and in weights. A file's name can be wrong."""
    if not all(meta.get(key) for key in ("size", "n_params", "n_vocab", "n_embd")):
        return None
    bits = 8 * meta["size"] / meta["n_params"]
    if bits > 24:
        return rounding_of("F32")
    if bits > 12:
        return rounding_of("F16" if re.search(r"(?i)(?<!b)fp?16[^/\\]*$", path) else "BF16")
    share = min(meta["n_vocab"] * meta["n_embd"] / meta["n_params"], 0.9)  # the output layer's, often in Q8_0
    whole = min(max(int((bits - _Q8_BITS * share) / (1 - share) - 0.2), 2), 8)
    return ggml_rounding(f"{whole}-bit GGUF", whole)
