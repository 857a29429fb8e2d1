"""One side's plain generation, as its user would write it: load, tokenize, generate, print. No hooks."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bisect_cli.recording.texts import arbitrary_ids, natural_text


def short_prompt(length: int, number: int) -> list[int]:
    """One of many, in ids that any vocabulary has."""
    return random.Random(number).choices(range(3, 100), k=length)


def prompts(ids: Sequence[int], requests: int) -> list[list[int]]:
    return [list(ids)] if requests == 1 else [short_prompt(len(ids), number) for number in range(requests)]


def on_torch(settings: dict[str, Any], length: int, steps: int, requests: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = settings["model"]
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=settings["dtype"], attn_implementation=settings.get("attention")
    )
    if (Path(folder) / "tokenizer.json").exists():
        ids = AutoTokenizer.from_pretrained(folder)(natural_text(length)).input_ids[:length]
    else:
        ids = list(arbitrary_ids(length, model.config.vocab_size))
    for prompt in torch.tensor(prompts(ids, requests))[:, None]:
        out = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=steps,
            min_new_tokens=steps,
            do_sample=False,
        )
        print(out[0, length:].tolist())


class _Nobody:
    replaces = False

    def __call__(self, *offered: Any, **more: Any) -> None:
        return None


def on_jax(settings: dict[str, Any], length: int, steps: int, requests: int) -> None:
    from bisect_hooks.core.types import UNWATCHED, Request
    from bisect_hooks.engines.jax.engine import load

    engine = load(settings)
    spec = engine.spec()
    assert spec is not None
    ids = (
        engine.encode(natural_text(length))[:length]
        if engine.tokenizer()
        else arbitrary_ids(length, spec.vocab)
    )
    for prompt in prompts(ids, requests):
        print(engine.run([Request(0, (tuple(prompt),), steps)], UNWATCHED, _Nobody())[0][0])


if __name__ == "__main__":
    side = json.loads(sys.argv[1])
    {"torch": on_torch, "jax": on_jax}[side["engine"]](side, *map(int, sys.argv[2:]))
