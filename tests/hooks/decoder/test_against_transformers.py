import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.tensorfile import TensorFile, write_tensors
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import UNWATCHED, Request, Site
from bisect_hooks.engines.jax.engine import load
from tests.checkpoints import FAMILIES, make_checkpoint

PROMPT = tuple(range(5, 17))  # past every tiny window
FORCED = (40, 41, 90, 7, 7, 100, 3)
ORIGINAL = {"original_max_position_embeddings": 16}
FACTORS = {"short_factor": [1 + n / 8 for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "exact-gelu": ("llama", {"hidden_act": "gelu"}),
    "old-linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "new-spelling": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "llama3": (
        "llama",
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 0.5,
                "high_freq_factor": 2.0,
                **ORIGINAL,
            }
        },
    ),
    "yarn": (
        "qwen2",
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
    ),
    "dynamic": ("llama", {"max_position_embeddings": 8, "rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "longrope": (
        "phi3",
        {"sliding_window": None, "rope_scaling": {"type": "longrope", **FACTORS}, **ORIGINAL},
    ),
    "partial-rotary": ("phi3", {"partial_rotary_factor": 0.5}),
    "unnormalised-top-k": ("qwen3_moe", {"norm_topk_prob": False}),
}


def decoder_logits(folder, tmp_path, cache_free=None):
    job = Job((Request(0, (PROMPT,), len(FORCED), (FORCED,)),), UNWATCHED, cache_free=cache_free)
    record(load({"model": str(folder)}), job, tmp_path / "trace")
    trace = Trace(tmp_path / "trace")
    return np.concatenate(
        [trace.read(Site(0, 0, step, None, "logits")).values for step in cache_free or range(7)]
    )


def transformers_logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        rows = [
            model(torch.tensor([PROMPT + FORCED[:step]]), use_cache=False).logits[0, -1] for step in range(7)
        ]
    return torch.stack(rows).numpy()


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_logits_match_transformers_in_prefill_and_decode(name, tmp_path):
    family, changes = VARIANTS.get(name, (name, {}))
    folder = make_checkpoint(tmp_path / "model", family, num_hidden_layers=3, **changes)
    # Dynamic RoPE changes every key at every step, which only a pass without a cache follows.
    ours = decoder_logits(folder, tmp_path, tuple(range(7)) if name == "dynamic" else None)
    np.testing.assert_allclose(ours, transformers_logits(folder), atol=5e-5)


def test_a_sharded_multimodal_checkpoint_gives_its_text_models_logits(tmp_path):
    text = make_checkpoint(tmp_path / "text", "gemma3", num_hidden_layers=3)
    folder, file = tmp_path / "multimodal", TensorFile(text / "model.safetensors")
    folder.mkdir()
    arrays = {f"language_model.{key}": file[key] for key in file.shapes} | {
        "vision_tower.w": np.ones(3, "f4")
    }
    shards = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(arrays)}
    for shard in set(shards.values()):
        write_tensors(folder / shard, {key: arrays[key] for key in arrays if shards[key] == shard}, {})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    config = {"model_type": "gemma3", "text_config": json.loads((text / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(decoder_logits(folder, tmp_path), transformers_logits(text), atol=5e-5)
