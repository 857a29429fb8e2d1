"""MaxText's own name for each tensor, and the code that makes it."""

from __future__ import annotations

from typing import Any

from bisect_hooks.core.names import CACHES, NORMS, label
from bisect_hooks.core.source import source_of
from bisect_hooks.core.types import Origin
from bisect_hooks.engines.maxtext.layout import OUTSIDE, Layout, Path


def origins(layout: Layout) -> dict[str, Origin]:
    from maxtext.inference.kvcache import KVCache
    from maxtext.layers.attention_op import AttentionOp
    from maxtext.layers.attentions import Attention
    from maxtext.layers.embeddings import Embed
    from maxtext.layers.linears import DenseGeneral, MlpBlock
    from maxtext.layers.normalizations import RMSNorm

    def maker(name: str) -> Any:
        if name in NORMS:
            return RMSNorm.__call__
        return Embed.__call__ if name == "embed" else DenseGeneral.__call__

    within: dict[str, tuple[Path, Any]] = {
        **{name: (path, maker(name)) for name, path in layout.modules.items()},
        **dict.fromkeys(
            ("q_rope", "k_rope"), (("self_attention", "rotary_embedding"), Attention.apply_rotary_embedding)
        ),
        **dict.fromkeys(CACHES, (("self_attention", "KVCache_0"), KVCache.__call__)),
        "attn": (("self_attention", "attention_op"), AttentionOp.__call__),
        "act": (("mlp",), MlpBlock.__call__),
        "out": ((), None),
    }
    found = {name: Origin("/".join(path), source_of(maker(name))) for name, path in OUTSIDE.items()}
    if layout.spec.tied:
        found["logits"] = Origin(found["embed"].name)
    for layer in range(len(layout.spec.layers)):
        prefix, index = layout.place(layer)
        suffix = "" if index is None else f"[{index}]"
        for name, (path, code) in within.items():
            found[label(layer, name)] = Origin("/".join(prefix + path) + suffix, code and source_of(code))
    return found
