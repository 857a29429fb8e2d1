"""Reads a transformers config, in old or new spelling, as a Spec. Standard library only."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from typing import Any

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.sense import MAX_LAYERS, check_spec
from bisect_hooks.core.spec import LayerSpec, Rope, Spec
from bisect_hooks.decoder.families import FAMILIES, Family

_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "attention_heads"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "intermediate_size": ("n_inner",),
    "max_position_embeddings": ("n_positions",),
    "rms_norm_eps": ("layer_norm_epsilon",),
    "hidden_act": ("activation_function",),
    "num_local_experts": ("num_experts",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
}
_ACTIVATIONS = {
    **{"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu", "gelu_python": "gelu"},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
}
# Keys that change the computation when they are set, and that the decoder has no code for.
_NOT_IMPLEMENTED = (
    *("quantization_config", "quantization", "attention_chunk_size", "use_bidirectional_attention"),
    *("add_cross_attention", "scale_attn_by_inverse_layer_idx", "rope_interleaved", "clip_qkv", "alibi"),
    *("dual_chunk_attention_config", "num_kv_shared_layers", "per_layer_config", "pruned_heads"),
    *("shared_expert_intermediate_size", "n_shared_experts", "no_rope_layers", "blocksparse_block_size"),
)
_ROPE_KEYS = {
    *(
        "rope_type",
        "type",
        "rope_theta",
        "factor",
        "partial_rotary_factor",
        "original_max_position_embeddings",
    ),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "truncate", "attention_factor"),
    *("mscale", "mscale_all_dim", "short_factor", "long_factor", "finetuned"),
}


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
                table[part] = table = _table(table.get(part), path)
            table[inner[-1]] = value
        else:
            result[key] = value
        reader = _Reader(result)
        _read(reader)
        known = {*reader.asked, *text_config(config), "attention_bias", "mlp_bias"}
        if key not in known:
            nearest = difflib.get_close_matches(key, known, 1, 0)[0]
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
    return _read(_Reader(text_config(config)))


def read_dequantized_spec(config: Mapping[str, Any]) -> Spec:
    """For an engine that gives its weights dequantised, so that the way they are stored is no obstacle."""
    return read_spec({**text_config(config), "quantization": None, "quantization_config": None})


class _Reader:
    """A config under all the spellings of its keys, with its family's defaults."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.name = str(config.get("model_type"))
        self.family = FAMILIES.get(self.name, Family(windows="all"))
        self.unsupported = [] if self.name in FAMILIES else [f"model_type {self.name}"]
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """A null in the config switches a feature off, so it does not fall back to the family's value."""
        spellings = (key, *_SPELLINGS.get(key, ()))
        self.asked.update(spellings)
        found = [self.config[spelling] for spelling in spellings if spelling in self.config]
        values = found or [self.family.defaults.get(key)]
        return next((value for value in values if value is not None), default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise Refusal(
                f"The model's config needs {key} as a positive whole number, and has {value!r:.40}."
            )
        return value

    def number(self, key: str) -> float | None:
        return None if self.get(key) is None else float(self.get(key))


def _read(reader: _Reader) -> Spec:
    try:
        spec = _spec(reader)
        check_spec(spec)
        return spec
    except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
        raise Refusal(f"The model's config has a missing or senseless value ({error}). Correct it.") from None


def _spec(reader: _Reader) -> Spec:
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
            window, None if gpt2 else _rope(reader, head_dim, window is not None), _experts(reader, index)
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


def _activation(reader: _Reader) -> str:
    name = str(reader.get("hidden_activation" if reader.family.post_norms else "hidden_act", "silu"))
    if name not in _ACTIVATIONS:
        reader.unsupported.append(f"activation {name}")
    # The first Gemma's configs say "gelu", but it was trained with the tanh form.
    return "gelu_tanh" if reader.name == "gemma" and name == "gelu" else _ACTIVATIONS.get(name, name)


def _windows(reader: _Reader, count: int) -> list[int | None]:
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


def _experts(reader: _Reader, index: int) -> int:
    dense = index in reader.get("mlp_only_layers", ()) or (index + 1) % reader.get("decoder_sparse_step", 1)
    experts = reader.get("num_local_experts", 0)
    return 0 if dense or type(experts) is not int else experts


def _rope(reader: _Reader, head_dim: int, sliding: bool) -> Rope:
    get, local = reader.get, sliding and reader.family.local_rope
    table: dict[str, Any] = {}
    for key in ("rope_parameters", "rope_scaling"):
        given = get(key, {})
        if "full_attention" in given or "sliding_attention" in given:
            table |= given.get("sliding_attention" if sliding else "full_attention") or {}
        elif not local:
            table |= given
            if "type" in given and "rope_type" not in given:
                table.pop("rope_type", None)
    table = {key: value for key, value in table.items() if value is not None}
    reader.unsupported += [f"RoPE parameter {key}" for key in table if key not in _ROPE_KEYS]

    kind = table.get("rope_type", table.get("type", "default"))
    kind = "longrope" if kind == "su" or (kind == "yarn" and "long_factor" in table) else kind
    base = float(table.get("rope_theta", get("rope_local_base_freq" if local else "rope_theta", 1e4)))
    dims = int(head_dim * table.get("partial_rotary_factor", get("partial_rotary_factor", 1.0)))
    if base <= 1 or not 0 <= dims <= head_dim:
        raise ValueError(f"RoPE with base {base} over {dims} of {head_dim} channels")
    if kind == "default":
        return Rope(base, dims)
    if kind == "linear":
        return Rope(base, dims, kind=kind, factor=float(table["factor"]))
    if kind not in ("dynamic", "llama3", "yarn", "longrope"):
        reader.unsupported.append(f"RoPE type {kind}")
        return Rope(base, dims)

    context = reader.size("max_position_embeddings")
    original = get("original_max_position_embeddings", table.get("original_max_position_embeddings", context))
    original = context if kind == "dynamic" else int(original)
    factor = float(table.get("factor", context / original))
    return Rope(base, dims, False, kind, factor, original, **_scaling(kind, table, factor, original, dims))


def _scaling(kind: str, table: Mapping[str, Any], factor: float, original: int, dims: int) -> dict[str, Any]:
    stretch = math.log(max(factor, 1.0))
    if kind == "llama3":
        return {"low": float(table["low_freq_factor"]), "high": float(table["high_freq_factor"])}
    if kind == "yarn":
        gain = 1 + 0.1 * stretch
        if table.get("mscale") and table.get("mscale_all_dim"):
            gain = (1 + 0.1 * table["mscale"] * stretch) / (1 + 0.1 * table["mscale_all_dim"] * stretch)
        return {
            "attention_factor": float(table.get("attention_factor", gain)),
            "low": float(table.get("beta_slow") or 1),
            "high": float(table.get("beta_fast") or 32),
            "truncate": bool(table.get("truncate", True)),
        }
    if kind == "longrope":
        short, long = (tuple(map(float, table[key])) for key in ("short_factor", "long_factor"))
        if not len(short) == len(long) == dims // 2:
            raise ValueError(f"LongRoPE needs {dims // 2} short and long factors")
        gain = float(table.get("attention_factor", math.sqrt(1 + stretch / math.log(original))))
        return {"attention_factor": gain, "short_factors": short, "long_factors": long}
    return {}
