"""A GGUF's tensors in our names and layout: the converter's changes, undone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import gguf
import numpy as np

from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import NORMS
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Operation, Weight
from bisect_hooks.decoder.rope import halves_from_neighbours
from bisect_hooks.engines.llamacpp.architecture import ARCHITECTURES
from bisect_hooks.engines.llamacpp.file import GgufFile
from bisect_hooks.engines.llamacpp.naming import Name
from bisect_hooks.engines.llamacpp.numbers import decode, format_of, input_format_of

EXPERTS = "ffn_moe_out"  # the node with their weighted sum
_DECAY = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.SSM_A].rpartition(".")[2]


def tensor_of(name: Name, spec: Spec) -> str:
    """What we call the result of the operation that uses a weight."""
    return name.role if name.role and (name.layer is None or not spec.unsupported) else name.stem


def key_of(name: Name, spec: Spec) -> str:
    return tensor_of(name, spec) + (".bias" if name.bias else "")


def unknown_tensors(file: GgufFile) -> tuple[str, ...]:
    """The graph uses every tensor that loads, so with one more (a scale, fused experts) it is not our model."""
    return tuple(dict.fromkeys(f"GGUF tensor {name.stem}" for name in file.names.values() if not name.role))


def operations_of(file: GgufFile, spec: Spec) -> tuple[Operation, ...]:
    """One for each weight but the vocabulary's tables, with its bias; and one for all of a layer's experts."""
    found: dict[tuple[int | None, str], Operation] = {}
    for name in sorted(file.names.values(), key=lambda name: name.bias) if spec.unsupported else ():
        tensor = tensor_of(name, spec)
        if tensor in ("embed", "logits"):
            continue
        new = Operation(name.layer, name.stem, tensor, f"{tensor}:input", (), name.spellings)
        if name.stem.endswith("_exps"):
            holders = tuple(path.rpartition(".")[0] for path in name.spellings if "experts." in path)
            new = Operation(name.layer, EXPERTS, EXPERTS, None, (), holders)
        known = found.get((name.layer, new.path), new)
        found[name.layer, new.path] = replace(known, weights=(*known.weights, key_of(name, spec)))
    return tuple(found.values())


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
                part = part.take(halves_from_neighbours(part.shape[axis], spec.head_dim), axis)
            yield name, part


def read_weights(file: GgufFile, spec: Spec, layer: int | None, on_gpu: bool) -> dict[str, Weight]:
    conventions, weights = Conventions(file, spec), {}
    for own, parsed in file.names.items():
        if parsed.layer != layer:
            continue
        stored, tensor, bias = file.tensors[own], tensor_of(parsed, spec), parsed.bias
        for name, values in conventions.undo(tensor, decode(stored.data, stored.type, stored.shape), 0):
            if name in NORMS and spec.norm_offset and not bias:
                values = widen(values) - np.float32(spec.norm_offset)
            if name == _DECAY and (widen(values) < 0).all():  # the converter stores -exp(A_log)
                values = np.log(-widen(values))
            multiplies = values.ndim > 1 and not name.startswith("embed")
            rounded = input_format_of(stored.type, on_gpu) if multiplies else None
            weight = Weight(values, format_of(stored.type), f"{own} ({stored.type})", rounded)
            weights[f"{name}.bias" if bias else name] = weight
    if "embed" in weights and "logits" not in weights:
        table, rounded = weights["embed"], input_format_of(file.tensors["token_embd.weight"].type, on_gpu)
        weights["logits"] = Weight(table.values, table.format, table.name, rounded)
    return weights
