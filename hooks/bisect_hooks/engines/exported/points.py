"""The tensors of a graph that are offered, under which names, and with which weights."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from bisect_hooks.core.names import TOWER, label
from bisect_hooks.core.types import Operation, Origin
from bisect_hooks.engines.exported.graph import Flow
from bisect_hooks.engines.exported.layers import Layer, has_heads_first
from bisect_hooks.engines.exported.units import LINEAR, NORM, TABLE, Unit
from bisect_hooks.modules.places import INPUT_OF


@dataclass(frozen=True)
class Point:
    layer: int | None
    name: str
    tensor: str
    heads_first: bool = False  # if it has four axes
    unit: Unit | None = None  # whose output it is


@dataclass
class Points:
    flow: Flow
    offered: list[Point] = field(default_factory=list)
    units: dict[int | None, dict[str, Unit]] = field(default_factory=dict)  # by layer and name
    consulted: list[str] = field(default_factory=list)  # tensors that are read, and not offered
    operations: list[Operation] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict)

    def outside(self, name: str) -> Unit | None:
        """A unit that is in no layer."""
        return self.units.get(None, {}).get(name)

    def add(self, layer: int | None, name: str, tensor: str, unit: Unit | None = None) -> str | None:
        """Returns the name, unless a fused operator keeps the tensor to itself."""
        maker = self.flow.maker.get(tensor) or (unit.node if unit else None)
        if maker is None or maker.is_hidden:
            return None
        self.offered.append(Point(layer, name, tensor, has_heads_first(self.flow, tensor), unit))
        self.origins[label(layer, name)] = Origin((unit.node if unit else maker).name)
        return name

    def add_unit(
        self, layer: int | None, name: str, unit: Unit, input: str | None, paths: Sequence[str]
    ) -> None:
        """`input` is the name under which to offer that, and `paths` are those that its module may have."""
        self.units.setdefault(layer, {})[name] = unit
        input = self.add(layer, input, unit.input) if input and unit.input else None
        output = self.add(layer, name, unit.output, unit)
        weight, bias = weight_keys(name)
        keys = (weight, bias) if unit.bias else (weight,)
        self.operations.append(Operation(layer, f"unit {name}", output, input, keys, tuple(paths)))

    def in_order(self) -> Points:
        self.offered.sort(key=lambda point: self.flow.order.get(point.tensor, 0))
        return self


def weight_keys(name: str) -> tuple[str, str]:
    """Those of a unit's weight and bias."""
    weight = f"{name}.weight" if name.startswith(TOWER) else name
    return weight, f"{name}.bias"


def decoder_points(
    flow: Flow, units: Sequence[Unit], layers: Sequence[Layer], logits: str, every_input: bool
) -> Points:
    """A unit whose part the flow of data does not tell has a number for its name, and is matched by its weights."""
    points = Points(flow)
    if not layers:
        return points
    for number, layer in enumerate(layers):
        roles = {unit: name for name, unit in layer.roles.items()}
        for count, unit in enumerate(layer.units):
            name = roles.get(unit, f"{unit.kind}{count}")
            input = INPUT_OF.get(name, f"{name}:input" if every_input or unit not in roles else None)
            within_layer = re.fullmatch(rf"(?:.*?\.)?{number}\.(.+)", unit.path)
            points.add_unit(number, name, unit, input, [within_layer[1]] if within_layer else [])
        for name, tensor in {**layer.rotated, "out": layer.output}.items():
            points.add(number, name, tensor)
    points.add(None, "embed", layers[0].input)
    points.units[None] = _outside(flow, units, layers, logits)
    if final := points.outside("final_norm"):
        points.add(None, "final_norm", final.output, final)
    head = points.outside("logits")
    if head and head.input and head.node.has_one_scale:
        points.consulted.append(head.input)
    points.origins["logits"] = Origin((head.node if head else flow.maker[logits]).name)
    return points.in_order()


def _outside(flow: Flow, units: Sequence[Unit], layers: Sequence[Layer], logits: str) -> dict[str, Unit]:
    before = flow.upstream([layers[0].input], ())
    after = flow.upstream([logits], [layers[-1].output]) - {layers[-1].output}
    tables = [unit for unit in units if unit.kind == TABLE]
    widths = {unit.weight.shape[1] for unit in tables if unit.output in before}
    candidates = {
        "embed": [unit for unit in tables if unit.output in before],
        "embed.positions": [u for u in tables if u.output not in flow.order and u.weight.shape[1] in widths],
        "final_norm": [unit for unit in units if unit.kind == NORM and unit.output in after],
        "logits": [unit for unit in units if unit.kind == LINEAR and unit.output in after],
    }
    return {name: found[0] for name, found in candidates.items() if len(found) == 1}


def encoder_points(flow: Flow, units: Sequence[Unit]) -> Points:
    """Every unit is matched by its weights."""
    points = Points(flow)
    parts = [part for whole in units for part in _parts(whole)]
    for count, unit in enumerate(parts):
        name = f"{TOWER}{unit.kind}.{count}"
        points.add_unit(None, name, unit, f"{name}:input", [unit.path] if unit.path else [])
    return points.in_order()


def _parts(unit: Unit) -> list[Unit]:
    """The linear inside a fused attention is q, k and v side by side."""
    if unit.kind == LINEAR and unit.node.is_hidden:
        return list(unit.parts([unit.weight.shape[0] // 3] * 3))
    return [unit]
