"""A GGUF's tensors in our names and layout: the converter's changes, undone."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import LINEARS, NORMS
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.llamacpp.architecture import ARCHITECTURES
from bisect_hooks.engines.llamacpp.file import GgufFile
from bisect_hooks.engines.llamacpp.numbers import decode, format_of, input_format_of

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_OURS = {
    **{"token_embd": "embed", "position_embd": "embed.positions", "output_norm": "final_norm"},
    **{"output": "logits", "attn_norm": "attn_norm", "attn_q": "q", "attn_k": "k", "attn_v": "v"},
    **{"attn_qkv": "qkv", "attn_q_norm": "q_norm", "attn_k_norm": "k_norm", "attn_output": "attn_out"},
    **{"post_attention_norm": "post_attn_norm", "ffn_norm": "mlp_norm", "post_ffw_norm": "post_mlp_norm"},
    **{"ffn_gate": "gate", "ffn_up": "up", "ffn_down": "mlp_out", "ffn_gate_inp": "router"},
    **{"ffn_gate_exps": "gate", "ffn_up_exps": "up", "ffn_down_exps": "mlp_out"},
}


def parse(name: str) -> tuple[int | None, str, bool] | None:
    """The layer of a weight, the tensor that it makes, and whether it is a bias."""
    match = _NAME.fullmatch(name)
    if match is None or match[2] not in _OURS:
        return None
    return None if match[1] is None else int(match[1]), _OURS[match[2]], match[3] == "bias"


def unknown_tensors(file: GgufFile) -> tuple[str, ...]:
    """The graph uses every tensor that loads, so with one more (a scale, fused experts) it is not our model."""
    names = (name for name in file.tensors if parse(name) is None and not name.startswith("rope_"))
    return tuple(dict.fromkeys("GGUF tensor " + re.sub(r"^blk\.\d+\.", "", name) for name in names))


class Conventions:
    """How this file's projections differ from a checkpoint's. That holds for weights and their outputs alike."""

    def __init__(self, file: GgufFile, spec: Spec) -> None:
        self._spec = spec
        self._interleaved = (
            file.architecture in ARCHITECTURES and ARCHITECTURES[file.architecture].interleaved
        )
        self._fused_gate = spec.gated and not any(".ffn_gate" in name for name in file.tensors)

    def parts(self, tensor: str) -> tuple[str, ...]:
        if tensor == "qkv":
            return "q", "k", "v"
        return ("gate", "up") if tensor == "up" and self._fused_gate else (tensor,)

    def undo(self, tensor: str, values: np.ndarray, axis: int) -> Iterator[tuple[str, np.ndarray]]:
        """Split what is fused along the channels' `axis`, and put each head's RoPE pairs in its two halves."""
        spec, parts = self._spec, self.parts(tensor)
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        for name, part in zip(parts, np.split(values, [q, q + kv] if tensor == "qkv" else len(parts), axis)):
            if self._interleaved and name in ("q", "k", "q_rope", "k_rope", "k_cache"):
                order = np.arange(part.shape[axis]).reshape(-1, spec.head_dim // 2, 2).swapaxes(1, 2)
                part = part.take(order.ravel(), axis)
            yield name, part


def read_weights(file: GgufFile, spec: Spec, layer: int | None, on_gpu: bool) -> dict[str, Weight]:
    conventions, weights = Conventions(file, spec), {}
    for own, stored in file.tensors.items():
        parsed = parse(own)
        if parsed is None or parsed[0] != layer:
            continue
        _, tensor, bias = parsed
        for name, values in conventions.undo(tensor, decode(stored.data, stored.type, stored.shape), 0):
            if name in NORMS and spec.norm_offset and not bias:
                values = widen(values) - np.float32(spec.norm_offset)
            rounded = input_format_of(stored.type, on_gpu) if name in LINEARS and not bias else None
            weight = Weight(values, format_of(stored.type), f"{own} ({stored.type})", rounded)
            weights[f"{name}.bias" if bias else name] = weight
    if "embed" in weights and "logits" not in weights:
        table, rounded = weights["embed"], input_format_of(file.tensors["token_embd.weight"].type, on_gpu)
        weights["logits"] = Weight(table.values, table.format, table.name, rounded)
    return weights
