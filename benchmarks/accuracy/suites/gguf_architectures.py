"""Architectures outside the built-in decoder, made by llama.cpp's own converter and run on its newest build.

That build takes minutes to compile, so the suite waits for BISECT_TEST_LLAMACPP_NEWEST=1.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.accuracy import convert_gguf
from benchmarks.accuracy.architectures import make_architecture
from benchmarks.accuracy.context import Context, case, trusted
from benchmarks.accuracy.tables import scores
from benchmarks.accuracy.trial import Place, Result, Trial, fault_at
from tests import ggufs

_NO_GROUPS = {"num_key_value_heads": 4}
_SMALL_SECTIONS = {
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
}
_FOURTH_SEES_ALL = {"layer_types": [*["sliding_attention"] * 3, "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "original_max_position_embeddings": 4096}
# By kind and type: what the tiny config needs so that llama.cpp, which has no key for these, means the same model.
TYPES: dict[str, dict[str, dict[str, Any]]] = {
    "dense": {
        **{name: {} for name in ("apertus", "bloom", "cohere", "glm4", "gpt_neox", "granite", "minicpm3")},
        **{name: {} for name in ("nemotron", "olmo2", "stablelm")},
        "phi": _NO_GROUPS | {"intermediate_size": 256},
        "smollm3": {"no_rope_layers": [1, 1, 1, 0]},
        "cohere2": _FOURTH_SEES_ALL,
        "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    },
    "mixture": {
        **{name: {} for name in ("granitemoe", "glm4_moe", "qwen2_moe")},
        "olmoe": _NO_GROUPS,
        "afmoe": _FOURTH_SEES_ALL | {"mup_enabled": True, "route_norm": True, "score_func": "sigmoid"},
        "gpt_oss": {"rope_parameters": _YARN | {"truncate": True}},
        "deepseek_v2": {"n_group": 1},
        "deepseek_v3": {"scoring_func": "sigmoid"},
        "llama4_text": {
            "attention_chunk_size": 8192,
            "no_rope_layers": [1, 1, 1, 0],
            "layer_types": [*["chunked_attention"] * 3, "full_attention"],
        },
    },
    "hybrid or recurrent": {
        **{name: {} for name in ("falcon_h1", "jamba", "lfm2", "lfm2_moe", "mamba2", "granitemoehybrid")},
        "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
        "qwen3_next": {},
        "qwen3_5_text": _SMALL_SECTIONS,
        "qwen3_5_moe_text": _SMALL_SECTIONS,
        "mamba": {"intermediate_size": 128},
        "falcon_mamba": {"intermediate_size": 128, "mixer_rms_eps": 1e-5},
    },
}
QUANTISED = ("F16", "Q8_0", "Q4_0")
# A wrong value in the file's metadata, and the first tensor that it spoils.
MISTAKES = (
    ("granite", "rope.freq_base", 5e5, 0, "q_rope"),
    ("granite", "attention.scale", 0.9, 0, "attn"),
    ("qwen2_moe", "expert_used_count", 1, 0, "mlp.experts"),
    ("qwen3_next", "rope.freq_base", 5e5, 1, "q_rope"),
    ("mamba2", "attention.layer_norm_rms_epsilon", 1e-3, 0, "norm"),
)
# Faults of llama.cpp itself, each read in its source, with the config that shows it. docs/engines/llamacpp.md has them.
OWN_FAULTS = {
    "gpt_oss": ({"rope_parameters": _YARN | {"truncate": False}}, 0),
    "bamba": ({"attn_rotary_emb": 8}, 1),
}


def trials(context: Context) -> Iterator[Trial]:
    if os.environ.get("BISECT_TEST_LLAMACPP_NEWEST") != "1":
        print("  not run: set BISECT_TEST_LLAMACPP_NEWEST=1", file=sys.stderr)
        return
    folder = context.folder / f"gguf-architectures-{context.seed}"
    every = [(kind, name) for kind, types in TYPES.items() for name in types]
    chosen = sorted(context.random("types").sample(every, min(context.count(len(every)), len(every))))
    checkpoints = [make_architecture(folder / n, n, context.seed, **TYPES[kind][n]) for kind, n in chosen]
    for name, (config, _) in OWN_FAULTS.items():
        checkpoints.append(make_architecture(folder / f"{name}-faulty", name, context.seed, **config))
    _convert(folder, checkpoints)

    def against(name: str, type: str, **settings: Any) -> Any:
        file = folder / f"{name}.gguf"
        if type != "F32":
            file = ggufs.quantize_file(file, folder / f"{name}.{type}.gguf", type)
        b = ggufs.side(file, library=str(ggufs.newest() / "lib"), **settings)
        return case(trusted(str(folder / name)), b, [context.tokens(20)], 3)

    for kind, name in chosen:
        yield Trial(f"{name}, F32", kind, against(name, "F32"), format="F32", baselines=False)
    for name, (_, layer) in OWN_FAULTS.items():
        truth = fault_at(Place(("prefill",), layer, ("q_rope",), causes=("rope",)))
        yield Trial(
            name, "llama.cpp's faults", against(f"{name}-faulty", "F32"), truth, "F32", baselines=False
        )
    for name, key, value, layer, tensor in MISTAKES:
        if any(name == other for _, other in chosen):
            place = Place(
                ("prefill",), layer, (tensor,), causes=("config", "rope", "scale", "routing", "norm")
            )
            both = against(name, "Q8_0", **{f"config.{key}": value})
            yield Trial(f"{name}, {key}", "wrong metadata", both, fault_at(place), "Q8_0", baselines=False)
    for number, (kind, name) in enumerate(chosen):
        type = QUANTISED[(number + context.seed) % len(QUANTISED)]
        try:
            both = against(name, type)
        except subprocess.CalledProcessError:
            print(f"  not made: llama-quantize fails on {name} in {type}", file=sys.stderr)
            continue
        yield Trial(f"{name}, {type}", f"{kind}, rounded", both, format=type, baselines=False)


def _convert(folder: Path, checkpoints: Sequence[Path]) -> None:
    source = ggufs.newest() / "source/vendor/llama.cpp"
    command = [sys.executable, "-B", convert_gguf.__file__, source, folder, *checkpoints]
    subprocess.run(command, check=True, capture_output=True)
    if failed := next(folder.glob("*.error"), None):
        raise RuntimeError(f"llama.cpp's converter failed on {failed.stem}: {failed.read_text()}")


def table(results: Sequence[Result]) -> str:
    lines = [f"- {result.name}: {result.said}" for result in results if not result.right]
    return "\n".join([scores(results), "", *lines])
