"""Which modules of an MLX model are watched, and what `match` needs to know of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bisect_hooks.core.names import IN_LAYER, OUTSIDE
from bisect_hooks.core.types import Operation
from bisect_hooks.engines.mlx.weights import weight_keys
from bisect_hooks.modules.places import Place, find_places

_TABLES = ("embed", "embed.positions", "logits")


def find_layout(
    modules: Mapping[str, Any], layers: Sequence[str], names: Mapping[str, str], every_module: bool
) -> list[Place]:
    """With `every_module`, also each module that holds others, and every input."""
    places = find_places(modules, layers, names)
    # What a RoPE rotates is known to be queries and keys only beside their projections.
    plain = {place.path.rpartition(".")[0] for place in places if place.role in ("k", "qkv")}
    places = [
        p
        for p in places
        if p.role != "rope" or p.named or not every_module or p.path.rpartition(".")[0] in plain
    ]
    known = {place.path for place in places}
    closed = tuple(f"{place.path}." for place in places if place.role == "experts")
    for path, module in modules.items():
        layer = next((number for number, root in enumerate(layers) if path.startswith(f"{root}.")), None)
        if path in known or path.startswith(closed) or not module.parameters():
            continue
        if layer is not None and every_module:
            name = path[len(layers[layer]) + 1 :]
            places.append(Place(layer, f"{name}:output" if name in IN_LAYER else name, path))
        elif layer is None and path not in layers and getattr(module.get("weight"), "ndim", 0) == 1:
            places.append(Place(None, path, path))
    return [_with_input(place, every_module) for place in places]


def _with_input(place: Place, every_module: bool) -> Place:
    """A module with a name of its own may turn out to be one whose input is a tensor of ours."""
    is_ours = place.role in (*IN_LAYER, *OUTSIDE, "qkv", "gate_up", "moe")
    if place.layer is None or place.role in ("out", "rope", "experts") or (is_ours and not every_module):
        return place
    return replace(place, own_input=f"{place.role}:input")


def operations_of(
    modules: Mapping[str, Any], layers: Sequence[str], places: Sequence[Place]
) -> Iterator[Operation]:
    for place in places:
        if place.named or place.role in (*_TABLES, "rope"):
            continue
        path = place.path if place.layer is None else place.path[len(layers[place.layer]) + 1 :]
        weights = weight_keys(modules, place)
        if place.role in ("out", "experts"):
            yield Operation(place.layer, path, weights=weights)
        elif len(place.tensors) == 1:
            yield Operation(place.layer, path, place.tensors[0], place.input, weights)
