"""A graph's constants, read only when asked for, and the weights that a few operators make of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bisect_hooks.core.formats import FLOATS, coarsest
from bisect_hooks.core.types import Weight

INTEGERS = "integers"
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Constant:
    name: str
    shape: tuple[int, ...]
    format: str  # the narrowest float format that it has been through, or INTEGERS
    read: Callable[[], np.ndarray]
    steps: Callable[[], np.ndarray] | None = None  # of a dequantised one: each value's scale

    @property
    def is_vector(self) -> bool:
        return sum(size > 1 for size in self.shape) == 1 and self.shape[-1] > 1 and self.format != INTEGERS

    def floats(self) -> np.ndarray:
        return np.asarray(self.read(), np.float32)

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> Constant:
        """`move` makes a view: a transpose, a reshape or a slice."""
        steps = self.steps
        return replace(
            self,
            shape=move(np.broadcast_to(0, self.shape)).shape,
            read=lambda: move(self.read()),
            steps=(lambda: move(steps())) if steps else None,
        )

    def rows(self, start: int, stop: int) -> Constant:
        return self.rearranged(lambda values: values[start:stop])

    def cast(self, format: str) -> Constant:
        if self.format == INTEGERS or format not in FLOATS:
            return self
        return replace(self, format=coarsest([self.format, format]))

    def minus(self, zero: Constant) -> Constant:
        return replace(self, read=lambda: self.floats() - zero.floats())

    def times(self, scale: Constant) -> Constant:
        """Whole numbers, dequantised."""
        return Constant(
            self.name,
            self.shape,
            "float32",
            lambda: self.floats() * scale.floats(),
            lambda: np.broadcast_to(scale.floats(), self.shape),
        )

    def scaled(self, factors: Constant) -> Constant:
        steps = self.steps
        return replace(
            self,
            read=lambda: self.floats() * factors.floats(),
            steps=(lambda: steps() * factors.floats()) if steps else None,
        )

    def spread(self, shape: Sequence[int], axis: int, block: int = 0) -> Constant:
        """A scale or zero point (one, one for each index of `axis`, or one a block), fit to multiply `shape`."""

        def read() -> np.ndarray:
            values = self.floats()
            if block:
                return np.repeat(values, block, axis).take(np.arange(shape[axis]), axis)
            return values.reshape([-1 if n == axis % len(shape) else 1 for n in range(len(shape))])

        return replace(self, read=read) if shape else self

    def unpacked(self, bits: int, rows: int, width: int) -> Constant:
        """[rows, width], from bytes that hold several numbers each, the lowest bits first."""

        def read() -> np.ndarray:
            shifts = np.arange(0, 8, bits, dtype=np.uint8)
            numbers = (self.read().reshape(rows, -1, 1) >> shifts) & np.uint8(2**bits - 1)
            return numbers.reshape(rows, -1)[:, :width]

        return replace(self, shape=(rows, width), read=read)

    def weight(self, input_format: str | None = None) -> Weight:
        values = self.floats()
        format = _grid(values, self.steps()) if self.steps else self.format
        return Weight(values, format, self.name, input_format)


def number(value: float) -> Constant:
    return Constant(str(value), (), "float32", lambda: np.array(value, np.float32))


def _grid(values: np.ndarray, steps: np.ndarray) -> str:
    """The format by the bits that a usual group really uses: under one scale for a whole matrix, that is fewer."""
    values, steps = np.atleast_2d(values, steps)
    stride = max(len(values) // _SAMPLED_ROWS, 1)
    values, steps = np.abs(values[::stride]), np.abs(steps[::stride])
    changes = np.flatnonzero((steps != steps[:, :1]).any(axis=0))
    group = int(changes[0]) if len(changes) and changes[0] > 1 else None
    starts = np.arange(0, values.shape[1], group or values.shape[1])
    peaks, step = (np.maximum.reduceat(each, starts, axis=1) for each in (values, steps))
    levels = np.nan_to_num(peaks[step > 0] / step[step > 0])
    bits = round(np.log2(np.median(levels) + 1)) + 1 if levels.size else 8
    return f"int{min(max(bits, 2), 16)}/{group or 'row'}"
