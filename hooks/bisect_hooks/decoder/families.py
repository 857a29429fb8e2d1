"""What each `model_type` means beyond its config: its wiring, and the values of keys that a config may omit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any] = field(default_factory=dict)
    # Which layers slide when the config has no `layer_types`.
    windows: Literal["none", "all", "pattern", "upper"] = "none"
    gemma: bool = False  # norms multiply by 1 + weight, and embeddings by sqrt(hidden)
    qk_norm: bool = False
    post_norms: bool = False
    qkv_bias: bool = False
    local_rope: bool = False  # sliding layers have a base of their own, and no scaling


_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "max_position_embeddings": 8192}
_GEMMA2 = {
    **_GEMMA,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}

FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}),
    "mistral": Family(
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}, windows="all"
    ),
    "mixtral": Family(
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        windows="all",
    ),
    "qwen2": Family(_QWEN, windows="upper", qkv_bias=True),
    "qwen3": Family({**_QWEN, "head_dim": 128}, windows="upper", qk_norm=True),
    "qwen3_moe": Family(
        {
            **_QWEN,
            "num_key_value_heads": 4,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": (),
        },
        windows="all",
        qk_norm=True,
    ),
    "gemma": Family({**_GEMMA, "num_key_value_heads": 16, "hidden_act": "gelu_pytorch_tanh"}, gemma=True),
    "gemma2": Family(
        {**_GEMMA2, "sliding_window_pattern": 2, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        windows="pattern",
        gemma=True,
        post_norms=True,
    ),
    "gemma3_text": Family(
        {
            **_GEMMA2,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        windows="pattern",
        gemma=True,
        qk_norm=True,
        post_norms=True,
        local_rope=True,
    ),
    "phi3": Family(
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        windows="all",
    ),
    "gpt2": Family(
        {
            "max_position_embeddings": 1024,
            "rms_norm_eps": 1e-5,
            "hidden_act": "gelu_new",
            "tie_word_embeddings": True,
        }
    ),
}
