"""A tiny random checkpoint of any `model_type`, made from its own default config by one rule.

The rule knows the words that configs use for sizes, and no model by name.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

CAUSAL = "AutoModelForCausalLM"
LAYERS = 4
MOST_PARAMETERS = 20_000_000
# The first pattern that fits a key gives its size. Heads times their width is the hidden size, and twice that inside.
_SIZES = {
    r"vocab_size.*|.*_vocab_size": 128,
    r"(mamba_|ssm_)(num_heads|n_heads)|n_mamba_heads": 8,
    r"(num_)?(mamba_|expert_)?n?_?groups?|o_groups|.*layer_period|n_recurrent_layers|num_layers_per_stack": 2,
    r"topk_group|.*layer_offset|n_(input|output)_layers|index(er)?_kv_heads": 1,
    r"attention_hidden_size": 128,
    r"attention_head_dim": 32,
    r"index(er)?_(budget|token_budget|pool_size)": 8,
    r"index(er)?_compress.*|index_num_.*_tokens": 2,
    r".*(key_value|kv|key)_heads": 2,
    r".*(n|num)_(.*_)?heads?|.*attention_heads": 4,
    r"(qk_)?(rope|nope)_head_dim|rotary_dim|dim_head_rope": 8,
    r".*head_dim|.*head_size|.*d_head|.*headdim|kv_channels|dim_head": 16,
    r".*(lora|laurel|step|dt|adapter|low)_rank.*|hidden_size_per_layer_input": 16,
    r".*(state_size|d_state|state_dim)": 8,
    r"mamba_d_ssm": 128,
    r".*(intermediate|ffn|inner|d_ff|dff|dim_ff|mlp_dim).*": 96,
    r"(.*_)?hidden_size|n_embd|d_model|.*emb(ed|edding)?_(dim|size|proj_dim)|lru_width|block_dim": 64,
    r"zero_expert_num|.*shared_experts?": 1,
    r".*(experts_per_tok|moe_top_?k|moe_k|selected_experts|top_k_experts).*": 2,
    r".*(n|num)_(.*_)?experts": 8,
    r".*(window|chunk_size|chunk_length|index_topk).*": 8,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers": 2,
    r"(num_hidden_|n_|num_|decoder_|encoder_|num_decoder_|num_encoder_)(layers?|blocks)": LAYERS,
}
# What is tried when the plain rule gives a config that does not run: as many key heads as heads; sizes for the
# keys that are null; lists and head sizes left for the config to derive; twice the heads; no size above its default.
_OPTIONS = ("no groups", "fill", "derive", "more heads", "no growth")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")


class CannotBuild(Exception):
    pass


def model_types() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def make_architecture(
    folder: Path,
    model_type: str,
    seed: int = 0,
    auto_class: str = CAUSAL,
    anywhere: dict[str, Any] | None = None,
    **overrides: Any,
) -> Path:
    """Raises CannotBuild if transformers itself cannot generate with any config that the rule gives.

    `anywhere` are values for keys wherever the config has them.
    """
    import transformers

    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    problems = []
    # Which sizes must be equal, and which keys follow from others, differs. The first config that runs is taken.
    for count in range(3):
        for options in itertools.combinations(_OPTIONS, count):
            try:
                default = transformers.AutoConfig.for_model(model_type)
                small = _shrunk(default.to_dict(), options, auto_class == CAUSAL, anywhere or {})
                config = type(default).from_dict(small | overrides)
                _running_model(config, auto_class, seed).save_pretrained(folder)
                return folder
            except Exception as error:
                problems.append(f"{type(error).__name__}: {' '.join(str(error).split())[:120]}")
    raise CannotBuild(problems[0])


def _running_model(config: Any, auto_class: str, seed: int) -> Any:
    import torch
    import transformers

    maker = getattr(transformers, auto_class)
    with torch.device("meta"):
        size = maker.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise CannotBuild(f"it keeps {size:,} parameters")
    torch.manual_seed(seed)
    model = maker.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    _randomise(model)
    if auto_class != CAUSAL:
        return model
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CannotBuild("transformers cannot load what it saves of the text model alone")
    ids = torch.arange(3, 23)[None]
    made = model.generate(
        ids, max_new_tokens=2, min_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    if not made.logits[-1].isfinite().any():
        raise CannotBuild("its logits are not finite")
    return model


def _shrunk(
    config: dict[str, Any], options: Collection[str], causal: bool, anywhere: dict[str, Any]
) -> dict[str, Any]:
    depth = next((config[key] for key in _DEPTHS if isinstance(config.get(key), int)), None)
    small = {}
    for key, value in config.items():
        size = _size_of(key, value, options)
        if key == "per_layer_config" or (
            "derive" in options and (isinstance(value, list) or re.search("head_dim|layer_ids", key))
        ):
            continue
        if key in anywhere:
            value = anywhere[key]
        elif isinstance(value, dict) and key.endswith(
            ("config", *(() if causal else ("encoder", "decoder")))
        ):
            value = _shrunk(value, options, causal, anywhere)
        elif re.search(r"token_(id|index)$|(pad|bos|eos)_index", key) and value is not None:
            value = 0 if "pad" in key else 1 if "bos" in key or "start" in key else 2
        elif re.search(r"attn_(layer_)?(indices|idxs)", key):
            value = [1, 3]
        elif key == "layer_types" and (len(set(value or ())) < 2) and (mixer := _mixer_of(config)):
            value = _of_each_kind([mixer, "full_attention"])
        elif isinstance(value, list) and (len(value) == depth or key.endswith(("layer_types", "block_type"))):
            value = [size] * LAYERS if size and type(value[0]) is int else _of_each_kind(value)
        elif size and ((type(value) is int and value > 0) or (value is None and "fill" in options)):
            value = size
        elif key.endswith("layer_ids") and isinstance(value, list):
            value = [1, 3]
        elif key == "is_decoder" and causal:
            value = True
        small[key] = value
    if "qk_head_dim" in small:
        small["qk_head_dim"] = small["qk_rope_head_dim"] + small["qk_nope_head_dim"]
    if "head_dim" in small and config["head_dim"] == config.get("qk_rope_head_dim", 0):
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def _size_of(key: str, value: Any, options: Collection[str]) -> int | None:
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
    if "no groups" in options and size == 2 and key.endswith("heads"):
        return 4
    if "no growth" in options and key == "attention_hidden_size":
        return 64
    if "more heads" in options and key == "num_heads":
        return 8
    return min(size, value) if "no growth" in options and size and type(value) is int else size


def _mixer_of(config: dict[str, Any]) -> str | None:
    """The other kind of layer of a hybrid whose default config has only one kind."""
    if any(key.startswith("mamba_") for key in config):
        return "linear_attention"
    return "conv" if any(key.startswith("conv_L") for key in config) else None


def _of_each_kind(by_layer: list[Any]) -> list[Any]:
    """Each kind of layer in turn, so that a few layers show them all."""
    kinds = [kind for number, kind in enumerate(by_layer) if kind not in by_layer[:number]]
    return [kinds[number % len(kinds)] for number in range(LAYERS)] if kinds else []


def _randomise(model: Any) -> None:
    """Weights large enough that attention is far from uniform, and that every norm, bias and state matters."""
    import torch

    with torch.no_grad():
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                noise = torch.randn_like(parameter)
                if parameter.ndim < 2 or re.search(r"A_log|time_|bias", name):
                    parameter += 0.2 * noise
                else:
                    inputs = parameter.shape[0 if type(module).__name__ == "Conv1D" else -1]
                    parameter.copy_(noise * inputs**-0.5)
            for name, buffer in module.named_buffers(recurse=False):
                if "bias" in name and buffer.ndim == 1 and buffer.is_floating_point():
                    buffer += 0.05 * torch.randn_like(buffer)
