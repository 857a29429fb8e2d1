"""A checkpoint of transformers 5 with the older spellings of config keys that mlx-lm reads."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

_SAME = (
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    ("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps", "norm_eps"),
    ("intermediate_size", "block_ff_dim"),
    ("hidden_size", "block_dim"),
    ("partial_rotary_factor", "rotary_pct"),
    ("rope_theta", "rotary_emb_base"),
    ("n_positions", "n_ctx"),
)
# What published configs state, and transformers has built in.
_BUILT_IN: dict[str, dict[str, Any]] = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "glm_moe_dsa": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "solar_open": {"intermediate_size": 96, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 16},
}


def respelt(model: Path, folder: Path) -> Path:
    """Each new key says what the config, or transformers, already says."""
    from transformers import AutoConfig

    shutil.copytree(model, folder, dirs_exist_ok=True)
    config, loaded = json.loads((model / "config.json").read_text()), AutoConfig.from_pretrained(model)
    if "text_config" in config:
        config["text_config"] = _with_old_keys(config["text_config"], loaded.text_config)
        config["vocab_size"] = config["text_config"]["vocab_size"]
    else:
        config = _with_old_keys(config, loaded)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _with_old_keys(config: dict[str, Any], loaded: Any) -> dict[str, Any]:
    old = {key: config[own] for key, own in loaded.attribute_map.items() if own in config}
    rope = config.get("rope_parameters") or {}
    if local := rope.get("sliding_attention"):
        old["rope_local_base_freq"] = local["rope_theta"]
    rope = rope.get("full_attention") or rope
    old |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    old["rope_scaling"] = (
        None if rope.get("rope_type", "default") == "default" else rope | {"type": rope["rope_type"]}
    )
    if (kinds := config.get("layer_types")) and "full_attention" in kinds:
        period = kinds.index("full_attention") + 1
        old |= dict.fromkeys(("full_attention_interval", "sliding_window_pattern"), period)
    known = old | {key: value for key, value in config.items() if value is not None}
    if "num_attention_heads" in known and "hidden_size" in known:
        old["head_dim"] = known["hidden_size"] // known["num_attention_heads"]
    if "expand" in known:
        old["intermediate_size"] = known["expand"] * known["hidden_size"]
    if mlps := config.get("mlp_layer_types"):
        old["is_moe_layer"] = [kind == "sparse" for kind in mlps]
    old |= _BUILT_IN.get(config["model_type"], {})
    for keys in _SAME:
        if values := [known[key] for key in keys if key in known]:
            old |= dict.fromkeys(keys, values[0])
    if config["model_type"].startswith("qwen3_5"):  # mlx-lm knows the text model by the whole one's name
        config = config | {"model_type": config["model_type"].removesuffix("_text")}
    if config["model_type"] == "granitemoehybrid":
        config = config | {
            "layer_types": ["attention" if k == "full_attention" else "mamba" for k in kinds or ()]
        }
    return config | {key: value for key, value in old.items() if config.get(key) is None}
