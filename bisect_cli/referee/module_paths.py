"""The path in transformers of the module that makes one of our tensors, where no side runs transformers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from bisect_hooks.core.names import LINEARS, NORMS
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Operation, Weight
from bisect_hooks.modules.places import INPUT_OF

# A tensor with no weight is made by the code round the module that has this one.
_BESIDE = {
    **dict.fromkeys(("q_rope", "k_rope", "k_cache", "v_cache", "attn"), "attn_out"),
    "act": "up",
    "out": "attn_norm",
}
# With no checkpoint to read them from, the names that nearly every decoder has.
_USUAL = {
    "embed": "model.embed_tokens",
    "attn_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attn_out": "self_attn.o_proj",
    "post_attn_norm": "post_attention_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "router": "mlp.gate",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "mlp_out": "mlp.down_proj",
    "post_mlp_norm": "post_feedforward_layernorm",
    "final_norm": "model.norm",
}


def module_path(spec: Spec, weights: Mapping[str, Weight], layer: int | None, tensor: str) -> str | None:
    """`weights` are a checkpoint's for that layer, if there is one."""
    if tensor == "logits":
        return "lm_head"
    with_weight = _BESIDE.get(tensor, tensor)
    if with_weight in weights:
        path = _as_loaded(weights[with_weight].name.removesuffix(".weight"), spec)
    elif with_weight in _USUAL:
        name = (
            "pre_feedforward_layernorm"
            if with_weight == "mlp_norm" and spec.post_norms
            else _USUAL[with_weight]
        )
        path = name if layer is None else f"model.layers.{layer}.{name}"
    else:
        return None
    if layer is not None and layer < len(spec.layers) and spec.layers[layer].experts and tensor == "mlp_out":
        return path.partition(".experts")[0].removesuffix(".down_proj")  # the block is judged whole
    path = "".join(path.partition(".experts")[:2])
    return path.rpartition(".")[0] if tensor in _BESIDE else path


def operations_of(spec: Spec, weights: Mapping[str, Weight], layer: int | None) -> Iterator[Operation]:
    """The decoder's operations that have a weight. A block of experts is one."""
    for tensor in [name for name in (*NORMS, *LINEARS) if name in weights and name != "logits"]:
        in_block = "router" in weights and tensor in ("gate", "up", "mlp_out")
        if in_block and tensor != "mlp_out":
            continue
        path = module_path(spec, weights, layer, tensor) or tensor
        keys = ("gate", "up", "mlp_out") if in_block else (tensor, f"{tensor}.bias")
        yield Operation(
            layer,
            path.split(f".{layer}.", 1)[-1],
            tensor,
            None if in_block else INPUT_OF.get(tensor),
            tuple(key for key in keys if key in weights),
        )


def _as_loaded(key: str, spec: Spec) -> str:
    """transformers renames a few keys of older checkpoints as it loads them."""
    trunk = "transformer." if spec.learned_positions else "model."
    key = key.replace("language_model.model.", "language_model.").replace("block_sparse_moe", "mlp")
    return key if key.startswith(trunk) else trunk + key
