"""Weights as loaded: each rank reads its pieces, and the engine's process joins them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.names import LINEARS, NORMS
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.batched.lora import holds_update, is_wrapper, update_of
from bisect_hooks.engines.batched.quantized import is_quantized, storage_of, times_identity
from bisect_hooks.engines.batched.structure import Structure
from bisect_hooks.engines.torch.arrays import format_of, to_host
from bisect_hooks.engines.torch.quantized.storage import Storage
from bisect_hooks.modules.places import INPUT_OF, Place


@dataclass(frozen=True)
class Piece:
    name: str
    weight: Weight
    axis: int = 0  # along which the ranks share the weight
    start: int = 0  # on that axis


def read_pieces(structure: Structure, layer: int | None, quantization: Mapping[str, Any]) -> list[Piece]:
    places = [place for place in structure.places if place.layer == layer and place.role != "experts"]
    with torch.inference_mode():
        return [piece for place in places for piece in _of_module(structure, place, quantization)]


def read_updates(structure: Structure, layer: int | None) -> list[Piece]:
    """What a LoRA adds to each weight, in the same pieces."""
    pieces: list[Piece] = []
    for place in (place for place in structure.places if place.layer == layer):
        wrapper = _wrapper(structure, place)
        if wrapper is not None and (update := update_of(wrapper)) is not None:
            parts = _pieces(structure, place, "weight", update)
            pieces += [replace(part, weight=replace(part.weight, format="float32")) for part in parts]
    return pieces


def updated_paths(structure: Structure) -> list[str]:
    return [f"{place.path}.weight" for place in structure.places if holds_update(_wrapper(structure, place))]


def _wrapper(structure: Structure, place: Place) -> Any:
    """The head's LoRA is kept by the module that makes the logits."""
    path = place.path
    if place.role == "logits":
        path = path.removesuffix(path.rpartition(".")[2]) + "logits_processor"
    return module if is_wrapper(module := structure.called.get(path)) else None


def join(pieces: Iterable[Piece], tied: bool = True) -> dict[str, Weight]:
    by_name: dict[str, dict[int, Piece]] = {}
    for piece in pieces:
        by_name.setdefault(piece.name, {}).setdefault(piece.start, piece)
    weights = {}
    for name, found in by_name.items():
        first, parts = found[0], [found[start].weight.values for start in sorted(found)]
        values = np.concatenate(parts, first.axis) if len(parts) > 1 else parts[0]
        weights[name] = replace(first.weight, values=values)
    if tied and "embed" in weights:
        weights.setdefault("logits", weights["embed"])
    return weights


def _of_module(structure: Structure, place: Place, quantization: Mapping[str, Any]) -> Iterator[Piece]:
    module = structure.modules[place.path]
    if not structure.by_weights and not set(place.tensors) <= {*LINEARS, *NORMS, "embed", "embed.positions"}:
        return
    storage = storage_of(module, quantization) if is_quantized(module) else None
    if isinstance(weight := _weight(module, storage), torch.Tensor):
        yield from _pieces(structure, place, "weight", weight, storage)
    if isinstance(bias := getattr(module, "bias", None), torch.Tensor):
        yield from _pieces(structure, place, "bias", bias)


def _pieces(
    structure: Structure, place: Place, kind: str, values: torch.Tensor, storage: Storage | None = None
) -> Iterator[Piece]:
    module, suffix = structure.modules[place.path], ".bias" if kind == "bias" else ""
    for name, part in structure.split(place, values, 0).items():
        is_split_by_input = kind == "weight" and place.input is not None
        axis = 1 if is_split_by_input else 0
        start = 0
        if vocabulary := getattr(module, "shard_indices", None):  # split by token, and padded
            start, part = vocabulary.org_vocab_start_index, part[: vocabulary.num_org_elements]
        elif name in LINEARS:
            shard = structure.shard(INPUT_OF[name] if is_split_by_input else name, part.shape[axis])
            start = shard.start if shard else 0
        if len(part):
            weight = Weight(to_host(part), format_of(part.dtype), f"{place.path}.{kind}")
            yield Piece(name + suffix, storage.of(weight) if storage else weight, axis, start)


def _weight(module: Any, storage: Storage | None) -> torch.Tensor | None:
    weight = getattr(module, "weight", None)
    if is_quantized(module):
        return times_identity(module) if storage else None
    is_linear = hasattr(module, "input_size")
    if is_linear and (weight is None or weight.numel() == 0):  # some kernels pack even a plain weight
        return times_identity(module)
    return weight
