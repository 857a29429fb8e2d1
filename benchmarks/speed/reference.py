"""How much memory the reference allocates. The checkpoint's mapped pages belong to the system, and do not count."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

import psutil

from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.types import UNWATCHED, Request


def write_model(folder: str, sizes: dict[str, int]) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 8192} | sizes
    config = AutoConfig.for_model("olmo2", eos_token_id=2, num_attention_heads=8, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def allocated() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(folder: str) -> dict[str, int]:
    import transformers.models.olmo2.modeling_olmo2  # noqa: F401  (its code is no part of the model)

    from bisect_hooks.engines.reference.engine import load

    before, seen = allocated(), []
    engine = load({"engine": "reference", "model": folder})
    layers = engine._model.model.layers
    for layer in layers:
        layer.mlp.register_forward_hook(lambda *_: seen.append(allocated()))
    record(engine, Job((Request(0, (tuple(range(3, 35)),), 1),), UNWATCHED), Path(folder) / "trace")
    layer, model = (4 * sum(p.numel() for p in module.parameters()) for module in (layers[0], engine._model))
    return {"peak": max(seen) - before, "layer": layer, "model": model}


if __name__ == "__main__":
    if sys.argv[3:] == ["write"]:
        write_model(sys.argv[1], json.loads(sys.argv[2]))
    else:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.speed.reference", *sys.argv[1:], "write"], check=True
        )
        print(json.dumps(measure(sys.argv[1])))
