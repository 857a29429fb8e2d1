"""Tiny random checkpoints of every family, as transformers would save them."""

import json
from pathlib import Path

import numpy as np

from bisect_hooks.core.formats import bfloat16_bits
from bisect_hooks.core.tensorfile import write_tensors
from bisect_hooks.decoder.config import read_spec

_SIZES = {
    **{"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048},
    **{"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False},
}
_GEMMA = {"head_dim": 16, "tie_word_embeddings": True}
_GEMMA2 = {**_GEMMA, "query_pre_attn_scalar": 24, "sliding_window": 8}
_QWEN = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
_CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 32},
    "gemma": {**_GEMMA, "hidden_act": "gelu_pytorch_tanh"},
    "gemma2": {**_GEMMA2, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 30.0},
    "gemma3": {
        **_GEMMA2,
        **{"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_theta": 1e6},
        **{"rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    },
    "phi3": {"sliding_window": 8},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 4, "n_positions": 2048, "vocab_size": 128},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "qwen3_moe": {
        **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        **{"norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 16},
    },
}
FAMILIES = tuple(_CONFIGS)


def make_checkpoint(folder, family="llama", seed=0, **overrides):
    """Weights are bfloat16, and large enough that attention is far from uniform and every norm matters."""
    config = {"model_type": family, "torch_dtype": "bfloat16", "bos_token_id": 1, "eos_token_id": 2}
    config |= {"pad_token_id": 0, **({} if family == "gpt2" else _SIZES), **_CONFIGS[family], **overrides}
    spec, random = read_spec(config), np.random.default_rng(seed)
    arrays = {}
    for key, shape in (_gpt2_shapes(spec) if family == "gpt2" else weight_shapes(spec, config)).items():
        values = random.standard_normal(shape, np.float32)
        if len(shape) == 2:
            values *= shape[0 if ".c_" in key else 1] ** -0.5
        else:
            values = 0.2 * values + (0 if key.endswith("bias") else 1 - spec.norm_offset)
        arrays[key] = bfloat16_bits(values)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "model.safetensors", arrays, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def weight_shapes(spec, config):
    hidden, q, kv = spec.hidden, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    modules = {"model.embed_tokens": (spec.vocab, hidden), "model.norm": (hidden,)}
    if not spec.tied:
        modules["lm_head"] = (spec.vocab, hidden)
    for index, layer in enumerate(spec.layers):
        norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * spec.post_norms
        inner = {f"{name}_layernorm": (hidden,) for name in norms} | {"self_attn.o_proj": (hidden, q)}
        if spec.family == "phi3":
            inner["self_attn.qkv_proj"] = (q + 2 * kv, hidden)
        else:
            inner |= {f"self_attn.{name}_proj": (width, hidden) for name, width in zip("qkv", (q, kv, kv))}
        if spec.qk_norm:
            inner |= {f"self_attn.{name}_norm": (spec.head_dim,) for name in "qk"}
        inner |= _mlp_shapes(spec, config, layer.experts)
        modules |= {f"model.layers.{index}.{name}": shape for name, shape in inner.items()}
    biased = ("q_proj", "k_proj", "v_proj") * (spec.family == "qwen2")
    biased += ("q_proj", "k_proj", "v_proj", "o_proj") * bool(config.get("attention_bias"))
    biased += ("gate_proj", "up_proj", "down_proj") * bool(config.get("mlp_bias"))
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if name.endswith(biased)}
    return {f"{name}.weight": shape for name, shape in modules.items()} | biases


def _mlp_shapes(spec, config, experts):
    hidden, width = spec.hidden, spec.mlp_width
    if spec.family == "phi3":
        return {"mlp.gate_up_proj": (2 * width, hidden), "mlp.down_proj": (hidden, width)}
    block, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    if spec.family == "mixtral":
        block, names = "block_sparse_moe", ("w1", "w3", "w2")
    width = config.get("moe_intermediate_size", width) if experts else width
    owners = [f"{block}.experts.{expert}" for expert in range(experts)] or [block]
    shapes = dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)]))
    router = {f"{block}.gate": (experts, hidden)} if experts else {}
    return router | {f"{owner}.{name}": shape for owner in owners for name, shape in shapes.items()}


def _gpt2_shapes(spec):
    hidden, width = spec.hidden, spec.mlp_width
    inner = {"ln_1": (hidden,), "attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden)}
    inner |= {"ln_2": (hidden,), "mlp.c_fc": (hidden, width), "mlp.c_proj": (width, hidden)}
    modules = {
        f"h.{index}.{name}": shape for index in range(len(spec.layers)) for name, shape in inner.items()
    }
    shapes = {"wte.weight": (spec.vocab, hidden), "wpe.weight": (spec.context, hidden)}
    for name, shape in (modules | {"ln_f": (hidden,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{key}": shape for key, shape in shapes.items()}
