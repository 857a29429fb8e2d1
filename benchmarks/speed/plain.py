"""One side's plain generation, as its user would write it: load, tokenize, generate, print. No hooks."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from bisect_cli.recording.texts import arbitrary_ids, natural_text


def on_torch(settings: dict[str, Any], length: int, steps: int) -> list[int]:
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
    prompt = torch.tensor([ids])
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps,
        min_new_tokens=steps,
        do_sample=False,
    )
    return out[0, length:].tolist()


class _Nobody:
    replaces = False

    def __call__(self, *offered: Any, **more: Any) -> None:
        return None


def on_jax(settings: dict[str, Any], length: int, steps: int) -> list[int]:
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
    return list(engine.run([Request(0, (ids,), steps)], UNWATCHED, _Nobody())[0][0])


if __name__ == "__main__":
    side = json.loads(sys.argv[1])
    print({"torch": on_torch, "jax": on_jax}[side["engine"]](side, int(sys.argv[2]), int(sys.argv[3])))
