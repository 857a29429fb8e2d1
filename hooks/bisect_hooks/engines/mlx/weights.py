"""An MLX model's weights as loaded, dequantised and under our names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx

from bisect_hooks.core.names import IN_LAYER, OUTSIDE
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.mlx.arrays import dequantize, format_of, to_host
from bisect_hooks.engines.mlx.hooks import split
from bisect_hooks.modules.places import Place

_EXPERT_PARTS = {"gate": "gate_proj", "up": "up_proj", "mlp_out": "down_proj"}
_OF_A_QUANTISED_WEIGHT = ("scales", "biases", "global_scale")


def read_weights(modules: Mapping[str, Any], places: Sequence[Place], spec: Spec | None) -> dict[str, Weight]:
    """`places` are those of one layer, or those outside the layers."""
    found: dict[str, Weight] = {}
    for place, kind in (pair for outer in places for pair in _parameters(modules, outer)):
        module = modules[place.path]
        values, format = module[kind], format_of(module[kind].dtype)
        if kind == "weight" and "scales" in module:
            values, format = dequantize(module, values, module["scales"], module.get("biases"))
        parts = split(place, spec, values, 0) if len(place.tensors) > 1 else [values]
        for name, part in zip(place.tensors, parts):
            found[_key(name, kind)] = Weight(to_host(part), format, f"{place.path}.{kind}")
    if "embed" in found:
        found.setdefault("logits", found["embed"])
    return found


def weight_keys(modules: Mapping[str, Any], place: Place) -> tuple[str, ...]:
    return tuple(_key(name, kind) for own, kind in _parameters(modules, place) for name in own.tensors)


def _parameters(modules: Mapping[str, Any], place: Place) -> Iterator[tuple[Place, str]]:
    if place.role == "experts":
        for name, own in _EXPERT_PARTS.items():
            if (path := f"{place.path}.{own}") in modules:
                yield from _parameters(modules, Place(place.layer, name, path))
        return
    module = modules[place.path]
    for kind, values in module.items():
        if not isinstance(values, mx.array) or kind.startswith("_"):
            continue
        if "scales" in module and kind in _OF_A_QUANTISED_WEIGHT:
            continue
        if "float" in format_of(values.dtype) or (kind == "weight" and "scales" in module):
            yield place, kind


def _key(tensor: str, kind: str) -> str:
    """A module with a name of its own goes by its parameters' paths, as in the checkpoint."""
    is_ours = tensor in (*IN_LAYER, *OUTSIDE, "embed.positions") and tensor != "out"
    return tensor if is_ours and kind == "weight" else f"{tensor}.{kind}"
