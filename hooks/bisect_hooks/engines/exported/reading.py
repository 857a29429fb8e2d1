"""From the arrays that a call gave to one sequence's rows, and the format that they were made in."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

from bisect_hooks.core.distance import norms, scales
from bisect_hooks.core.formats import coarsest
from bisect_hooks.engines.exported.graph import QUANTISERS, Flow
from bisect_hooks.engines.exported.points import Point
from bisect_hooks.engines.exported.runtime import Arrays
from bisect_hooks.engines.exported.units import Unit

# For a graph that rounds activations in places where we cannot measure what that costs.
UNMEASURED = "uint4/row"
_NOISE_MARGIN = 1.5  # a row's noise is a random draw round its mean


def has_fixed_grids(flow: Flow) -> bool:
    return any(
        node.kind in (*QUANTISERS, "QAttention") or node.kind.startswith("QLinear") for node in flow.nodes
    )


class Reader:
    def __init__(self, flow: Flow, dtype: str) -> None:
        self._sums, self._constants = flow.graph.sums, flow.graph.constants
        self.is_coarse = has_fixed_grids(flow)
        self.format = UNMEASURED if self.is_coarse else dtype

    def needed(self, points: Iterable[Point]) -> list[str]:
        """The graph's tensors from which these points are read."""
        tensors = []
        for point in points:
            tensors += self._terms(point.tensor)
            if point.unit and point.unit.input and point.unit.node.has_one_scale:
                tensors += self._terms(point.unit.input)
        return [tensor for tensor in dict.fromkeys(tensors) if tensor not in self._constants]

    def whole(self, point: Point, arrays: Arrays, batch: int, width: int) -> np.ndarray | None:
        """[sequence, column, channel], or [sequence, 1, channel] after pooling. None if it has no such shape."""
        values = self._values(point.tensor, arrays)
        if values is None or values.dtype.kind != "f" or values.ndim < 2:
            return None
        if values.ndim == 4 and point.heads_first:
            values = values.swapaxes(1, 2)
        if values.ndim == 2 and len(values) in (batch * width, batch):
            values = values.reshape(batch, -1, values.shape[1])
        elif values.ndim == 2 or values.shape[0] not in (1, batch) or values.shape[1] not in (1, width):
            return None
        values = _own_channels(point, values.reshape(*values.shape[:2], -1))
        return np.broadcast_to(values, (batch, *values.shape[1:]))

    def flat(self, point: Point, arrays: Arrays) -> np.ndarray | None:
        """[row, channel] of a call on one input. None for a tensor that is cut into heads."""
        values = self._values(point.tensor, arrays)
        if values is None or values.dtype.kind != "f" or values.ndim not in (2, 3):
            return None
        return _own_channels(point, values.reshape(-1, values.shape[-1]))

    def is_by_head(self, point: Point, arrays: Arrays) -> bool:
        return point.tensor in arrays and arrays[point.tensor].ndim > 3

    def format_of(self, unit: Unit | None, arrays: Arrays, rows: np.ndarray) -> str:
        """Of a unit's output `rows`. One scale for a whole input leaves few bits to a row without its outliers."""
        if unit is None or unit.input is None or not unit.node.has_one_scale:
            return self.format
        x = self._values(unit.input, arrays)
        if x is None:
            return self.format
        step = (max(float(x.max()), 0.0) - min(float(x.min()), 0.0)) / 255
        rounding = step / math.sqrt(12)  # the deviation of an error that is uniform over one step
        noise = _NOISE_MARGIN * rounding * _length_of(unit) / scales(norms(rows)).min()
        bits = math.floor(-math.log2(noise)) if 0 < noise < math.inf else 8
        return coarsest([self.format, f"uint{min(max(bits, 1), 8)}/row"])

    def _terms(self, tensor: str) -> list[str]:
        if tensor not in self._sums:
            return [tensor]
        return [term for operand in self._sums[tensor] for term in self._terms(operand)]

    def _values(self, tensor: str, arrays: Arrays) -> np.ndarray | None:
        if tensor not in self._sums:
            return self._constants[tensor].floats() if tensor in self._constants else arrays.get(tensor)
        first, second = (self._values(operand, arrays) for operand in self._sums[tensor])
        return None if first is None or second is None else np.add(first, second, dtype=np.float32)


def _own_channels(point: Point, values: np.ndarray) -> np.ndarray:
    return values[..., point.unit.channels] if point.unit and point.unit.channels else values


@functools.lru_cache(maxsize=4096)
def _length_of(unit: Unit) -> float:
    return float(np.linalg.norm(unit.weight.floats()))
