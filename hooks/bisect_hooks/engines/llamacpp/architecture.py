"""A GGUF's metadata as a Spec: what llama.cpp makes of it, which is not always what the checkpoint meant."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bisect_hooks.core.formats import widen
from bisect_hooks.core.spec import LayerSpec, Rope, Spec
from bisect_hooks.engines.llamacpp.file import GgufFile
from bisect_hooks.engines.llamacpp.numbers import decode


@dataclass(frozen=True)
class Architecture:
    family: str
    gemma: bool = False  # the converter adds 1 to norms' weights, and the graph scales embeddings
    interleaved: bool = False  # the converter makes RoPE's pairs neighbours, in Q and K
    pattern: int = 0  # every so many layers one sees everything, and the others slide; 0: no layer slides
    window: int = 0  # where the file gives none
    wide_scale_layers: int = 0  # with this many layers, scores are scaled by hidden / heads


ARCHITECTURES = {
    "llama": Architecture("llama", interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
    "phi3": Architecture("phi3"),
    "gpt2": Architecture("gpt2"),
    "gemma": Architecture("gemma", gemma=True),
    "gemma2": Architecture("gemma2", gemma=True, pattern=2, window=4096, wide_scale_layers=46),
    "gemma3": Architecture("gemma3_text", gemma=True, pattern=6, wide_scale_layers=62),
}


def read_spec(file: GgufFile, metadata: Mapping[str, Any], vocab: int) -> Spec:
    """`metadata` is the file's with any overrides, and llama.cpp has accepted it."""
    name, tensors = file.architecture, file.tensors
    kind = ARCHITECTURES.get(name, Architecture(name))
    unsupported = [] if name in ARCHITECTURES else [f"GGUF architecture {name}"]
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}

    def size(key: str, default: int = 0) -> int:
        values = own.get(key, default)
        if isinstance(values, list) and len(set(values)) > 1:
            unsupported.append(f"{key} by layer")
        return int(max(values, default=0) if isinstance(values, list) else values)

    hidden, heads = size("embedding_length"), size("attention.head_count") or 1
    count = size("block_count") - size("nextn_predict_layers")  # those only draft further tokens
    head_dim = size("attention.key_length", hidden // heads)
    rope = None if name == "gpt2" else _rope(file, own, head_dim)
    local = rope
    if rope and name == "gemma3":
        local = Rope(float(own.get("rope.freq_base_swa", 1e4)), rope.dims)
    layers = tuple(
        LayerSpec(window, local if window else rope, size("expert_count"))
        for window in _windows(kind, own, count)
    )
    scale = (hidden // heads if count == kind.wide_scale_layers else head_dim) ** -0.5
    return Spec(
        family=kind.family,
        vocab=vocab,
        hidden=hidden,
        heads=heads,
        kv_heads=size("attention.head_count_kv", heads) or 1,
        head_dim=head_dim,
        mlp_width=size("feed_forward_length"),
        layers=layers,
        attn_scale=scale,
        context=size("context_length") or None,
        norm="layer" if name == "gpt2" else "rms",
        norm_eps=own.get("attention.layer_norm_rms_epsilon", own.get("attention.layer_norm_epsilon", 0.0)),
        norm_offset=float(kind.gemma),
        qk_norm="blk.0.attn_q_norm.weight" in tensors,
        post_norms="blk.0.post_attention_norm.weight" in tensors,
        activation="gelu_tanh" if kind.gemma or name == "gpt2" else "silu",
        gated=name != "gpt2",
        attn_softcap=(own.get("attn_logit_softcapping", 50.0) or None) if name == "gemma2" else None,
        logit_softcap=own.get("final_logit_softcapping", 30.0 if name == "gemma2" else None) or None,
        embed_scale=math.sqrt(hidden) if kind.gemma else 1.0,
        learned_positions="position_embd.weight" in tensors,
        tied="output.weight" not in tensors,
        top_k=size("expert_used_count"),
        unsupported=tuple(dict.fromkeys(unsupported)),
    )


def _windows(kind: Architecture, own: Mapping[str, Any], count: int) -> list[int | None]:
    window = own.get("attention.sliding_window", kind.window) if kind.pattern else 0
    pattern = own.get("attention.sliding_window_pattern", kind.pattern)
    if not isinstance(pattern, list):
        pattern = [pattern == 0 or (index + 1) % pattern != 0 for index in range(count)]
    return [window if window and slides else None for slides in pattern[:count]]


def _rope(file: GgufFile, own: Mapping[str, Any], head_dim: int) -> Rope:
    rope = Rope(float(own.get("rope.freq_base", 1e4)), own.get("rope.dimension_count", head_dim))
    original = own.get("rope.scaling.original_context_length", own.get("context_length", 0))
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1.0
    gain = own.get("rope.scaling.attn_factor", 1.0)

    def divisors(name: str) -> tuple[float, ...]:
        stored = file.tensors.get(f"{name}.weight")
        return tuple(widen(decode(stored.data, stored.type, stored.shape)).tolist()) if stored else ()

    # Llama 3's scaling is stored as one divisor for each frequency, which is LongRoPE with two equal tables.
    short, long = (divisors("rope_freqs") or divisors(f"rope_factors_{end}") for end in ("short", "long"))
    if short and long:
        tables: dict[str, Any] = {"short_factors": short, "long_factors": long, "attention_factor": gain}
        return replace(rope, kind="longrope", original_context=original, **tables)
    kind = own.get("rope.scaling.type", "linear")
    if factor == 1 or kind == "none":
        return rope
    if kind == "yarn":
        gain *= 1 + 0.1 * math.log(max(factor, 1.0))
        return Rope(rope.base, rope.dims, False, "yarn", factor, original, gain, low=1.0, high=32.0)
    return replace(rope, kind="linear", factor=factor)
