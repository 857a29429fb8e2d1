"""Where MaxText keeps each of our tensors and weights, and the conventions that it applies to them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder.rope import halves_from_neighbours
from bisect_hooks.engines.maxtext.architecture import GEMMA, GEMMA_BLOCK, interleaves

Path = tuple[str, ...]

# Within a layer: the module that makes each tensor. A norm has one name in Gemma, and another elsewhere.
MODULES: dict[str, Path] = {
    "attn_norm": ("pre_self_attention_layer_norm",),
    "q": ("self_attention", "query"),
    "k": ("self_attention", "key"),
    "v": ("self_attention", "value"),
    "q_norm": ("self_attention", "query_norm"),
    "k_norm": ("self_attention", "key_norm"),
    "attn_out": ("self_attention", "out"),
    "mlp_norm": ("post_self_attention_layer_norm",),
    "gate": ("mlp", "wi_0"),
    "up": ("mlp", "wi_1"),
    "mlp_out": ("mlp", "wo"),
}
GEMMA_MODULES: dict[str, Path] = {
    **MODULES,
    "attn_norm": ("pre_self_attention_norm",),
    "post_attn_norm": ("post_self_attention_norm",),
    "mlp_norm": ("pre_ffw_norm",),
    "post_mlp_norm": ("post_ffw_norm",),
}
OUTSIDE: dict[str, Path] = {
    "embed": ("token_embedder",),
    "final_norm": ("decoder", "decoder_norm"),
    "logits": ("decoder", "logits_dense"),
}
_ROTATED = ("q", "k", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache")


@dataclass(frozen=True)
class Layout:
    spec: Spec
    config: Any

    @property
    def modules(self) -> dict[str, Path]:
        table = GEMMA_MODULES if self.spec.family.startswith("gemma") else MODULES
        unused = () if self.spec.qk_norm or self.spec.unsupported else ("q_norm", "k_norm")
        return {name: path for name, path in table.items() if name not in unused}

    def place(self, layer: int) -> tuple[Path, int | None]:
        """A layer's path in the trees of weights and caches, and its index on their scanned axis."""
        if not self.config.scan_layers:
            return ("decoder", f"layers_{layer}"), None
        if self.spec.family != GEMMA:
            return ("decoder", "layers"), layer
        block, within = divmod(layer, GEMMA_BLOCK)
        if block < len(self.spec.layers) // GEMMA_BLOCK:
            return ("decoder", "layers", f"layers_{within}"), block
        return ("decoder", "layers_remainder", f"layers_{within}"), None

    def fold(self, name: str) -> float:
        """What MaxText's value is over ours: Llama's query projection includes the scale of the scores."""
        folded = self.spec.family == "llama" and name in ("q", "q_rope")
        return 1 / math.sqrt(self.spec.head_dim) if folded else 1.0

    def channels(self, name: str, width: int) -> np.ndarray | None:
        """For each of our channels, MaxText's. None where they are the same."""
        if name not in _ROTATED or not interleaves(self.config.get_keys()):
            return None
        return halves_from_neighbours(width, self.spec.head_dim)

    def ours(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A tensor's rows [row, channel], with MaxText's conventions undone."""
        if (channels := self.channels(name, rows.shape[1])) is not None:
            rows = rows[:, channels]
        return rows if self.fold(name) == 1 else rows.astype(np.float32) / np.float32(self.fold(name))
