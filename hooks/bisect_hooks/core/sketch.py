"""Seeded random projections: a few numbers that keep the distance between two large arrays."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from bisect_hooks.core.formats import round_to, widen
from bisect_hooks.core.mapping import release
from bisect_hooks.core.products import weight_product
from bisect_hooks.core.stacked import Stacked
from bisect_hooks.core.types import Fingerprint, Weight

SKETCH_WIDTH = 16  # estimates a distance to within about 20%
_BLOCK = 1 << 20  # values widened at a time
_ENDS = 8  # values at each end


@functools.lru_cache(maxsize=64)
def projection(width: int, columns: int = SKETCH_WIDTH) -> np.ndarray:
    """[width, columns] of ±1/sqrt(columns). The signs are SHAKE-128's bits, the same under every numpy."""
    stream = hashlib.shake_128(b"bisect-cli").digest((width * columns + 7) // 8)
    bits = np.unpackbits(np.frombuffer(stream, np.uint8))[: width * columns].reshape(width, columns)
    return ((2.0 * bits - 1.0) / columns**0.5).astype(np.float32)


def sketch_weight(values: np.ndarray, rounded_to: str | None = None) -> np.ndarray:
    """A weight projected from both sides (a vector from one), optionally as another format would hold it."""

    def read(block: np.ndarray) -> np.ndarray:
        return widen(block) if rounded_to is None else round_to(block, rounded_to)

    def from_right(matrix: np.ndarray) -> np.ndarray:
        right = projection(matrix.shape[1], 4)
        count = max(_BLOCK // max(matrix.shape[1], 1), 1)  # rows at a time
        rows = []
        for start in range(0, len(matrix), count):
            rows.append(read(matrix[start : start + count]) @ right)
            release(matrix[start : start + count])
        return np.concatenate(rows)

    def projected(matrix: np.ndarray) -> np.ndarray:
        signs = projection(matrix.shape[1], 4).T
        roundings = (rounded_to,) if rounded_to else ()
        return weight_product(signs, matrix, roundings, lambda: from_right(matrix).T).T

    with np.errstate(all="ignore"):
        if values.ndim < 2:
            return read(values.reshape(-1)) @ projection(values.size)
        # Experts are taken one by one: they may lie apart, and joining them would copy them.
        by_expert = isinstance(values, Stacked) or (values.ndim == 3 and values.size > _BLOCK)
        matrices = list(values) if by_expert else [values.reshape(-1, values.shape[-1])]
        rows = np.concatenate([projected(matrix) for matrix in matrices])
        return (projection(len(rows), 8).T.astype(np.float64) @ rows).reshape(-1)


def extremes(values: np.ndarray) -> tuple[float, ...]:
    """The mean, then both ends of the sorted, centred values. Another order or an added constant keeps the ends."""
    flat, total, ends = values.reshape(-1), 0.0, np.zeros(0, np.float32)
    for start in range(0, flat.size, _BLOCK):
        block = widen(flat[start : start + _BLOCK])
        total += float(block.sum(dtype=np.float64))
        if len(ends) == 2 * _ENDS:
            block = block[(block < ends[_ENDS - 1]) | (block > ends[_ENDS])]
        ends = np.sort(np.concatenate([ends, block]))
        ends = np.delete(ends, np.s_[_ENDS:-_ENDS])
    mean = total / max(flat.size, 1)
    return (mean, *(float(value) - mean for value in ends)) if np.isfinite(mean) else ()


def joint_extremes(parts: Sequence[tuple[int, Sequence[float]]]) -> tuple[float, ...]:
    """Those of several weights together, from each one's size and extremes."""
    if not all(size and own for size, own in parts):
        return ()
    mean = sum(size * own[0] for size, own in parts) / sum(size for size, _ in parts)
    ends = np.sort([own[0] + value - mean for _, own in parts for value in own[1:]])
    return (mean, *np.delete(ends, np.s_[_ENDS:-_ENDS]).tolist())


def fingerprint(weight: Weight, rounded_to: str | None = None) -> Fingerprint:
    def sketch(values: np.ndarray) -> tuple[float | None, ...]:
        return tuple(
            float(value) if np.isfinite(value) else None for value in sketch_weight(values, rounded_to)
        )

    values, slab = weight.values, weight.slab
    own = sketch(slab.of(values)) if slab and slab.stop > slab.start else ()
    stored = weight.format, weight.name, weight.input_format
    return Fingerprint(tuple(values.shape), sketch(values), *stored, slab, own, quantizer=weight.quantizer)
