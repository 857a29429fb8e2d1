"""An MLX model's weights as loaded, dequantised and under our names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.mlx.arrays import dequantize, format_of, to_host
from bisect_hooks.engines.mlx.hooks import split
from bisect_hooks.modules.places import Place

_EXPERT_PARTS = {"gate": "gate_proj", "up": "up_proj", "mlp_out": "down_proj"}


def read_weights(modules: Mapping[str, Any], places: Sequence[Place], spec: Spec | None) -> dict[str, Weight]:
    """`places` are those of one layer, or those outside the layers."""
    found: dict[str, Weight] = {}
    for place in places:
        if place.role == "experts":
            parts = [Place(place.layer, name, f"{place.path}.{own}") for name, own in _EXPERT_PARTS.items()]
            found |= read_weights(modules, [part for part in parts if part.path in modules], spec)
        else:
            found.update(_of_module(place, modules[place.path], spec))
    if "embed" in found:
        found.setdefault("logits", found["embed"])
    return found


def _of_module(place: Place, module: Any, spec: Spec | None) -> Iterator[tuple[str, Weight]]:
    # A module with a name of its own goes by its parameters' paths, as in the checkpoint.
    own = place.path.endswith(place.role) and "." in place.role
    for kind, suffix in (("weight", ".weight" * own), ("bias", ".bias")):
        if kind not in module:
            continue
        values, format = module[kind], format_of(module[kind].dtype)
        if kind == "weight" and "scales" in module:
            values, format = dequantize(module, values, module["scales"], module.get("biases"))
        elif "float" not in format:
            continue
        for name, part in zip(place.tensors, split(place, spec, values, 0)):
            yield name + suffix, Weight(to_host(part), format, f"{place.path}.{kind}")
