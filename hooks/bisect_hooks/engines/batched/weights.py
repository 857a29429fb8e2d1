"""Weights as loaded: each rank reads its pieces, and the engine's process joins them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.names import LINEARS, NORMS
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.batched.lora import holds_update, is_wrapper, update_of
from bisect_hooks.engines.batched.structure import Structure
from bisect_hooks.engines.torch.arrays import format_of, to_host
from bisect_hooks.modules.places import INPUT_OF, Place

_PROBE_ROWS = 1024


@dataclass(frozen=True)
class Piece:
    name: str
    weight: Weight
    axis: int = 0
    start: int = 0


def read_pieces(structure: Structure, layer: int | None) -> list[Piece]:
    places = [place for place in structure.places if place.layer == layer and place.role != "experts"]
    with torch.inference_mode():
        return [piece for place in places for piece in _of_module(structure, place)]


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
        values = np.concatenate(parts, first.axis) if parts[1:] else parts[0]
        weights[name] = Weight(values, first.weight.format, first.weight.name)
    if tied and "embed" in weights:
        weights.setdefault("logits", weights["embed"])
    return weights


def _of_module(structure: Structure, place: Place) -> Iterator[Piece]:
    module = structure.modules[place.path]
    if not structure.by_weights and not set(place.tensors) <= {*LINEARS, *NORMS, "embed", "embed.positions"}:
        return
    for kind in ("weight", "bias"):
        values = _weight(module) if kind == "weight" else getattr(module, "bias", None)
        if isinstance(values, torch.Tensor):
            yield from _pieces(structure, place, kind, values)


def _pieces(structure: Structure, place: Place, kind: str, values: torch.Tensor) -> Iterator[Piece]:
    module, suffix = structure.modules[place.path], ".bias" if kind == "bias" else ""
    for name, part in structure.split(place, values, 0).items():
        axis, start = int(kind == "weight" and place.input is not None), 0
        if vocabulary := getattr(module, "shard_indices", None):  # split by token, and padded
            start, part = vocabulary.org_vocab_start_index, part[: vocabulary.num_org_elements]
        elif name in LINEARS:
            shard = structure.shard(INPUT_OF[name] if axis else name, part.shape[axis])
            start = shard.start if shard else 0
        if len(part):
            format = (kind == "weight" and _integer_format(module)) or format_of(part.dtype)
            weight = Weight(to_host(part), format, f"{place.path}.{kind}")
            yield Piece(name + suffix, weight, axis, start)


def is_readable(module: Any) -> bool:
    method = getattr(module, "quant_method", None)
    return method is None or type(method).__name__.startswith("Unquantized") or bool(_integer_format(module))


def _integer_format(module: Any) -> str | None:
    """GPTQ and AWQ tell their grid."""
    config = getattr(getattr(module, "quant_method", None), "quant_config", None)
    bits, group = getattr(config, "weight_bits", None), getattr(config, "group_size", -1)
    return f"int{bits}/{group if group > 0 else 'row'}" if bits else None


def _weight(module: Any) -> torch.Tensor | None:
    weight = getattr(module, "weight", None)
    if not is_readable(module):
        return None
    if not hasattr(module, "input_size") or (
        weight is not None and weight.numel() and not _integer_format(module)
    ):
        return weight
    # The kernel keeps the weight packed in a way of its own. Its product with the identity is the weight.
    width = getattr(module, "input_size_per_partition", module.input_size)  # a router is not split
    device, rows = next(module.parameters()).device, []
    for start in range(0, width, _PROBE_ROWS):
        ones = torch.arange(start, min(start + _PROBE_ROWS, width), device=device)
        rows.append(
            module.quant_method.apply(
                module, torch.nn.functional.one_hot(ones, width).to(module.params_dtype)
            )
        )
    return torch.cat(rows).T.contiguous()
