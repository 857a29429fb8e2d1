"""Reads one layer's RoPE, with its scaling, from a transformers config in old or new spelling."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from bisect_hooks.core.spec import Rope
from bisect_hooks.decoder.config_keys import Reader

_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "short_factor",
    "long_factor",
    "finetuned",
}


def read_rope(reader: Reader, head_dim: int, sliding: bool) -> Rope:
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
    reader.unsupported += [f"RoPE parameter {key}" for key in table if key not in _KEYS]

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
