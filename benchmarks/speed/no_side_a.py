"""A recording judged against a checkpoint on disk: random bfloat16 weights, 32 layers, over 6 GB."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.meter import measure
from bisect_hooks.core.formats import bfloat16_bits
from bisect_hooks.core.tensorfile import write_tensors

GB = 2**30
ALLOWED_BYTES = GB  # under a sixth of each checkpoint
SIZES = {"num_hidden_layers": 32, "vocab_size": 32768, "num_attention_heads": 16, "num_key_value_heads": 4}
MIXTURE = {"hidden_size": 1024, "num_experts": 64, "num_experts_per_tok": 2}
MODELS: dict[str, dict[str, Any]] = {
    # The built-in decoder referees the first two, and transformers the others.
    "llama": {"hidden_size": 3072, "intermediate_size": 8192},
    "qwen3_moe": {**MIXTURE, "moe_intermediate_size": 512, "head_dim": 64},
    "olmo2": {"hidden_size": 3072, "intermediate_size": 8192},
    "olmoe": {**MIXTURE, "intermediate_size": 512},
}


def make_random(folder: Path, model_type: str, sizes: dict[str, Any]) -> Path:
    """Each expert is a tensor of its own, as on the hub, so transformers has to stack them."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, dtype="bfloat16", eos_token_id=2, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder)
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    for key in [key for key in shapes if key.endswith("experts.down_proj")]:
        (count, hidden, width), at = shapes.pop(key), key.removesuffix("down_proj")
        del shapes[f"{at}gate_up_proj"]
        for expert in range(count):
            shapes[f"{at}{expert}.gate_proj.weight"] = shapes[f"{at}{expert}.up_proj.weight"] = width, hidden
            shapes[f"{at}{expert}.down_proj.weight"] = hidden, width

    # Drawing billions of values would take minutes, so each weight is a window on one long draw.
    random, largest = np.random.default_rng(0), max(int(np.prod(shape)) for shape in shapes.values())
    pool = bfloat16_bits(0.02 * random.standard_normal(2 * largest, np.float32))
    arrays = {
        key: pool[random.integers(largest) :][: np.prod(shape)].reshape(shape)
        if len(shape) > 1
        else bfloat16_bits(random.uniform(0.5, 1.5, shape))
        for key, shape in shapes.items()
    }
    write_tensors(folder / "model.safetensors", arrays, {"format": "pt"})
    return folder


def judged(model_type: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model = make_random(Path(folder) / "model", model_type, SIZES | MODELS[model_type])
        trace, variables = f"{folder}/b.trace", {"BISECT_CLI_CACHE": f"{folder}/cache"}
        tool = [sys.executable, "-m", "bisect_cli"]
        request = ["--token-ids", "5,17,33,9,64,21,700,1234", "--steps", "2"]
        measure([*tool, "record", str(model), "-s", "engine=torch", *request, "-o", trace], variables)
        size = (model / "model.safetensors").stat().st_size
        judge = [*tool, "run", str(model), trace, "-a", "engine=reference", "--json", "-"]
        cost = measure(judge, variables, ALLOWED_BYTES)
    verdict = json.loads(cost.stdout)["verdict"]
    share = f"{cost.memory / GB:.2f} GB of {size / GB:.1f}, or {cost.memory / size:.1%}"
    return f"{share} ({verdict} in {cost.cpu:.0f} s)"


def no_side_a(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    for model_type in MODELS:
        yield f"peak memory with the reference as A, {model_type}", judged(model_type)
