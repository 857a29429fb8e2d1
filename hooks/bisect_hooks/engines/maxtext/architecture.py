"""MaxText's keys for a Spec, and the Spec that its keys mean: the model as intended, whatever its code does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.spec import LayerSpec, Rope, Spec

GEMMA = "gemma3_text"
GEMMA_BLOCK = 6  # layers in Gemma 3's pattern, of which the last is global
SIZES = ("vocab", "hidden", "heads", "kv_heads", "head_dim", "mlp_width")
_FAMILIES = {"gemma3": GEMMA, "llama2": "llama", "qwen3": "qwen3"}  # by decoder_block
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu_tanh", "relu": "relu"}
_LLAMA3_SCALING: dict[str, Any] = {
    "kind": "llama3",
    "factor": 8.0,
    "original_context": 8192,
    "low": 1.0,
    "high": 4.0,
}
# Keys that change the computation or the layout of weights in a way that we cannot undo.
_NOT_UNDONE = (
    "quantization",
    "fused_qkv",
    "fused_mlp",
    "use_mrope",
    "use_untrainable_positional_embedding",
    "attention_bias",
    "mlp_bias",
    "attention_sink",
    "moba",
)


def keys_for(spec: Spec) -> dict[str, Any]:
    """The keys that make MaxText this model. One that it cannot be made into is refused."""
    block = next((block for block, family in _FAMILIES.items() if family == spec.family), None)
    if block is None:
        raise Refusal(
            f"The maxtext engine reads Gemma 3, Llama and Qwen 3 checkpoints, and this one is {spec.family}. "
            "Convert it with MaxText, and give your .yml file and load_parameters_path."
        )
    gemma, rope = spec.family == GEMMA, _rope_where(spec, sliding=False) or Rope(1e6, spec.head_dim)
    keys = {
        "override_model_config": True,
        "model_name": "default",
        "decoder_block": block,
        "base_num_decoder_layers": len(spec.layers),
        "base_emb_dim": spec.hidden,
        "base_num_query_heads": spec.heads,
        "base_num_kv_heads": spec.kv_heads,
        "base_mlp_dim": spec.mlp_width,
        "head_dim": spec.head_dim,
        "vocab_size": spec.vocab,
        "mlp_activations": ["gelu" if spec.activation == "gelu_tanh" else spec.activation, "linear"],
        "normalization_layer_epsilon": spec.norm_eps,
        "use_qk_norm": spec.family == "qwen3",
        "use_post_attn_norm": gemma,
        "use_post_ffw_norm": gemma,
        "logits_via_embedding": spec.tied,
        "normalize_embedding_logits": gemma,
        "attn_logits_soft_cap": spec.attn_softcap or 0.0,
        "final_logits_soft_cap": spec.logit_softcap or 0.0,
        "rope_type": "llama3.1" if rope.kind == "llama3" else "default",
        "rope_use_scale": True,
        "rope_min_timescale": 1,
        "rope_max_timescale": int(rope.base),
        "rope_linear_scaling_factor": rope.factor if rope.kind == "linear" else 1.0,
        "enable_dropout": False,
    }
    if gemma:
        # MaxText picks Gemma's query scale by the model's name.
        by_head = math.isclose(spec.attn_scale, spec.head_dim**-0.5)
        keys["model_name"] = "gemma3-4b" if by_head else "gemma3-27b"
        keys["sliding_window_size"] = spec.layers[0].window or 0
        keys["local_rope_max_timescale"] = int((_rope_where(spec, sliding=True) or rope).base)
    sizes = {key.removeprefix("base_"): value for key, value in keys.items()}
    if rope.kind == "llama3" and rope.factor != _LLAMA3_SCALING["factor"]:
        raise Refusal(
            f"This checkpoint's RoPE scaling has a factor of {rope.factor:g}, and MaxText's is fixed at 8. Run it "
            "on another engine, or give both sides MaxText's with -s config.rope_scaling.factor=8 "
            "(config.rope_parameters.factor=8, where the config has that table)."
        )
    if different := _differences(spec, spec_of(keys | sizes)):
        raise Refusal(
            f"MaxText has no setting for this checkpoint's {' and '.join(different)}. Run it on another engine, "
            "or change the config on both sides with -s config.KEY=VALUE."
        )
    return keys


def spec_of(keys: Mapping[str, Any]) -> Spec:
    block = word(keys["decoder_block"])
    family, head_dim = _FAMILIES.get(block, block), keys["head_dim"]
    gemma, tied, activations = family == GEMMA, keys["logits_via_embedding"], list(keys["mlp_activations"])
    unsupported = [key for key in _NOT_UNDONE if word(keys.get(key) or "")]
    if block not in _FAMILIES:
        unsupported.append(f"decoder_block {block}")
    if activations[0] not in _ACTIVATIONS or activations[1:] != ["linear"]:
        unsupported.append(f"mlp_activations {activations}")
    if word(keys["rope_type"]) not in ("default", "llama3.1"):
        unsupported.append(f"rope_type {word(keys['rope_type'])}")
    if interleaves(keys) and keys["rope_use_scale"] and keys["rope_min_timescale"] != 1:
        unsupported.append("rope_min_timescale with Llama 3.1's scaling")
    if keys.get("trainable_position_size", 0) > 0:
        unsupported.append("trainable_position_size")
    if gemma and not (keys["use_post_attn_norm"] and keys["use_post_ffw_norm"]):
        unsupported.append("Gemma 3 without its post-norms")
    wide_scale = keys["model_name"] == "gemma3-27b"
    return Spec(
        family=family,
        vocab=keys["vocab_size"],
        hidden=keys["emb_dim"],
        heads=keys["num_query_heads"],
        kv_heads=keys["num_kv_heads"],
        head_dim=head_dim,
        mlp_width=keys["mlp_dim"],
        layers=tuple(
            _layer(keys, sliding=gemma and (index + 1) % GEMMA_BLOCK != 0)
            for index in range(keys["num_decoder_layers"])
        ),
        attn_scale=(keys["emb_dim"] // keys["num_query_heads"] if wide_scale else head_dim) ** -0.5,
        norm_eps=keys["normalization_layer_epsilon"],
        norm_offset=float(gemma),
        qk_norm=gemma or (family == "qwen3" and keys["use_qk_norm"]),
        post_norms=gemma,
        activation=_ACTIVATIONS.get(activations[0], "silu"),
        attn_softcap=keys["attn_logits_soft_cap"] or None,
        logit_softcap=(keys["final_logits_soft_cap"] or None) if tied else None,
        embed_scale=math.sqrt(keys["emb_dim"]) if gemma else 1.0,
        tied=tied,
        unsupported=tuple(unsupported),
    )


def interleaves(keys: Mapping[str, Any]) -> bool:
    """Whether RoPE pairs neighbouring channels. The engine undoes that, so a Spec never says so."""
    return keys["model_name"].startswith("llama3.1") or word(keys["rope_type"]) == "llama3.1"


def word(value: Any) -> str:
    """A key's value as it is written, whether this release keeps it as text or as an enum."""
    return str(getattr(value, "value", value))


def _layer(keys: Mapping[str, Any], sliding: bool) -> LayerSpec:
    local = sliding and keys["local_rope_max_timescale"] > 0
    # Timescales run from the least to the greatest, so the least is a linear factor, and the base is their ratio.
    least = keys["rope_min_timescale"]
    rope = Rope(keys["local_rope_max_timescale" if local else "rope_max_timescale"] / least, keys["head_dim"])
    factor = least * (1.0 if sliding or interleaves(keys) else keys["rope_linear_scaling_factor"])
    if interleaves(keys) and keys["rope_use_scale"]:
        rope = replace(rope, **_LLAMA3_SCALING)
    elif factor != 1:
        rope = replace(rope, kind="linear", factor=factor)
    return LayerSpec(keys["sliding_window_size"] if sliding else None, rope)


def _rope_where(spec: Spec, sliding: bool) -> Rope | None:
    return next((layer.rope for layer in spec.layers if bool(layer.window) == sliding), None)


def _differences(wanted: Spec, made: Spec) -> list[str]:
    def facts(spec: Spec) -> dict[str, Any]:
        return asdict(replace(spec, context=None, layers=())) | {
            "sliding windows": [layer.window for layer in spec.layers],
            "RoPE scaling": [layer.rope for layer in spec.layers],
        }

    first, second = facts(wanted), facts(made)
    return [name.replace("unsupported", "activation") for name in first if first[name] != second[name]]
