"""Reads a transformers config, in old or new spelling, as a Spec. Standard library only."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.sense import MAX_LAYERS, check_spec
from bisect_hooks.core.settings import nearest_key
from bisect_hooks.core.spec import LayerSpec, Spec
from bisect_hooks.decoder.config_keys import Reader
from bisect_hooks.decoder.config_rope import read_rope

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
}
# Keys that change the computation when they are set, and that the decoder has no code for.
_NOT_IMPLEMENTED = (
    "quantization_config",
    "quantization",
    "attention_chunk_size",
    "use_bidirectional_attention",
    "add_cross_attention",
    "scale_attn_by_inverse_layer_idx",
    "rope_interleaved",
    "clip_qkv",
    "alibi",
    "dual_chunk_attention_config",
    "num_kv_shared_layers",
    "per_layer_config",
    "pruned_heads",
    "shared_expert_intermediate_size",
    "n_shared_experts",
    "no_rope_layers",
    "blocksparse_block_size",
)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's part of a config that may be multimodal."""
    text = config.get("text_config")
    if not isinstance(text, Mapping):
        return dict(config)
    shared = {
        key: config[key] for key in ("quantization_config", "quantization", "eos_token_id") if key in config
    }
    return {"model_type": f"{config.get('model_type')}_text", **text, **shared}


def override(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The text config with `config.KEY` settings applied. A key that would change nothing is refused."""
    result = text_config(config)
    for path, value in changes.items():
        key, *inner = path.removeprefix("text_config.").split(".")
        if inner:
            table = result[key] = _table(result.get(key), path)
            for part in inner[:-1]:
                table[part] = _table(table.get(part), path)
                table = table[part]
            table[inner[-1]] = value
        else:
            result[key] = value
        reader = Reader(result)
        _read(reader)
        known = {*reader.asked, *text_config(config), "attention_bias", "mlp_bias"}
        if key not in known:
            nearest = nearest_key(key, known)
            raise Refusal(f"The model's config has no key {key}. Did you mean config.{nearest}?")
        if key in ("rope_theta", "rope_local_base_freq") and result.get("rope_parameters"):
            result["rope_parameters"] = _with_base(result["rope_parameters"], key, value)
    return result


def _table(value: Any, path: str) -> dict[str, Any]:
    if value and not isinstance(value, Mapping):
        raise Refusal(f"config.{path} names a key inside {value!r:.40}, which is no table. Set it whole.")
    return dict(value or {})


def _with_base(tables: Mapping[str, Any], key: str, base: Any) -> dict[str, Any]:
    """The new spelling wins over the old, so an override in the old one has to reach it."""
    kind = "full_attention" if key == "rope_theta" else "sliding_attention"
    if kind in tables:
        return {**tables, kind: {**tables[kind], "rope_theta": base}}
    return {**tables, "rope_theta": base}


def read_spec(config: Mapping[str, Any]) -> Spec:
    """What the decoder cannot express is listed in `Spec.unsupported`."""
    return _read(Reader(text_config(config)))


def read_dequantized_spec(config: Mapping[str, Any]) -> Spec:
    """For an engine that gives its weights dequantised, so that the way they are stored is no obstacle."""
    return read_spec({**text_config(config), "quantization": None, "quantization_config": None})


def _read(reader: Reader) -> Spec:
    try:
        spec = _spec(reader)
        check_spec(spec)
        return spec
    except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
        raise Refusal(f"The model's config has a missing or senseless value ({error}). Correct it.") from None


def _spec(reader: Reader) -> Spec:
    family, get, gpt2 = reader.family, reader.get, reader.name == "gpt2"
    hidden, heads = reader.size("hidden_size"), reader.size("num_attention_heads")
    head_dim, kv_heads = reader.size("head_dim", hidden // heads), reader.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} heads cannot share {kv_heads} key-value heads")
    count = reader.size("num_hidden_layers")
    if count > MAX_LAYERS:
        raise ValueError(f"{count} layers, over the limit of {MAX_LAYERS}")
    reader.unsupported += [key for key in _NOT_IMPLEMENTED if get(key)]
    layers = tuple(
        LayerSpec(
            window, None if gpt2 else read_rope(reader, head_dim, window is not None), _experts(reader, index)
        )
        for index, window in enumerate(_windows(reader, count))
    )
    scale = float(get("query_pre_attn_scalar") if family.post_norms else head_dim) ** -0.5
    width = get("intermediate_size", 4 * hidden)
    return Spec(
        family=reader.name,
        vocab=reader.size("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=width if type(width) is int else 0,
        layers=layers,
        attn_scale=scale if get("scale_attn_weights", True) else 1.0,
        context=int(get("max_position_embeddings", 0)) or None,
        norm="layer" if gpt2 else "rms",
        norm_eps=float(get("rms_norm_eps", 1e-6)),
        norm_offset=float(family.gemma),
        qk_norm=family.qk_norm,
        post_norms=family.post_norms,
        activation=_activation(reader),
        gated=not gpt2,
        attn_softcap=reader.number("attn_logit_softcapping"),
        logit_softcap=reader.number("final_logit_softcapping"),
        embed_scale=math.sqrt(hidden) if family.gemma else 1.0,
        learned_positions=gpt2,
        tied=bool(get("tie_word_embeddings", False)),
        top_k=int(get("num_experts_per_tok", 0)) if any(layer.experts for layer in layers) else 0,
        normalize_top_k=bool(get("norm_topk_prob", True)),
        unsupported=tuple(dict.fromkeys(reader.unsupported)),
    )


def _activation(reader: Reader) -> str:
    name = str(reader.get("hidden_activation" if reader.family.post_norms else "hidden_act", "silu"))
    if name not in _ACTIVATIONS:
        reader.unsupported.append(f"activation {name}")
    # The first Gemma's configs say "gelu", but it was trained with the tanh form.
    return "gelu_tanh" if reader.name == "gemma" and name == "gelu" else _ACTIVATIONS.get(name, name)


def _windows(reader: Reader, count: int) -> list[int | None]:
    rule, get = reader.family.windows, reader.get
    slides = rule != "none" and get("use_sliding_window", True) and get("sliding_window")
    window = reader.size("sliding_window") if slides else None
    if kinds := get("layer_types"):
        other = set(kinds) - {"full_attention", "sliding_attention"}
        reader.unsupported += [f"layer type {kind}" for kind in sorted(other)]
        if len(kinds) < count:
            raise ValueError(f"{len(kinds)} layer_types for {count} layers")
        return [window if kind == "sliding_attention" else None for kind in kinds[:count]]
    if rule == "pattern":
        return [window if (index + 1) % get("sliding_window_pattern") else None for index in range(count)]
    first = get("max_window_layers") if rule == "upper" else 0
    return [window if index >= first else None for index in range(count)]


def _experts(reader: Reader, index: int) -> int:
    dense = index in reader.get("mlp_only_layers", ()) or (index + 1) % reader.get("decoder_sparse_step", 1)
    experts = reader.get("num_local_experts", 0)
    return 0 if dense or type(experts) is not int else experts
