"""A checkpoint with the shapes of Gemma 3 4B's text model, and random bfloat16 weights: 7.8 GB in 34 layers."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from bisect_hooks.core.formats import bfloat16_bits
from bisect_hooks.core.tensorfile import write_tensors
from bisect_hooks.decoder.config import read_spec
from tests.checkpoints import weight_shapes

CONFIG = {
    "model_type": "gemma3_text",
    "torch_dtype": "bfloat16",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def make_large(folder: Path, layers: int) -> Path:
    config = CONFIG | {"num_hidden_layers": layers}
    random = np.random.default_rng(0)
    # Drawing four billion values would take minutes, so each weight is a window on one long draw.
    pool = bfloat16_bits(0.02 * random.standard_normal(40_000_003, np.float32))
    files = {}
    for index, (key, shape) in enumerate(weight_shapes(read_spec(config), config).items()):
        files[key] = f"model-{index}.safetensors"
        write_tensors(
            folder / files[key], {key: np.resize(pool[random.integers(10**7) :], shape)}, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
