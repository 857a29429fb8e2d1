"""MLX arrays for a tap, and MLX's quantised formats in our words."""

from __future__ import annotations

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from bisect_hooks.core.tap import Arrays


def format_of(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def to_host(array: Any) -> np.ndarray:
    """As float32, float16 or bfloat16 bits."""
    if array.dtype == mx.bfloat16:
        return np.asarray(mx.contiguous(array).view(mx.uint16))
    return np.asarray(array if array.dtype == mx.float16 else array.astype(mx.float32))


def side_by_side(array: Any) -> Any:
    """From [1, head, position, channel] to [position, channel]."""
    return array[0].transpose(1, 0, 2).reshape(array.shape[2], -1)


def dequantize(owner: Any, packed: Any, scales: Any, biases: Any = None) -> tuple[Any, str]:
    """The values, and their format. `owner` is the module or the cache that knows the bits and group size."""
    bits, group, mode = owner.bits, owner.group_size, getattr(owner, "mode", "affine")
    if mode == "affine":
        wide = scales.astype(mx.float32), biases.astype(mx.float32)
        return mx.dequantize(packed, *wide, group_size=group, bits=bits), f"int{bits}/{group}"
    # The widest step of a 4-bit float is a third of its largest value, as on a grid of 3-bit integers.
    format = "float8_e4m3" if bits == 8 else f"int3/{group}"
    unpack = partial(mx.dequantize, group_size=group, bits=bits, mode=mode)
    if (outer := getattr(owner, "global_scale", None)) is None:
        return unpack(packed, scales), format
    # Each expert has a scale of its own on top, and the product does not fit bfloat16.
    experts = zip(packed, scales, outer)
    return mx.stack([unpack(*pair, global_scale=scale, dtype=mx.float32) for *pair, scale in experts]), format


class MlxArrays(Arrays):
    """Chooses rows and makes sketches on MLX's own device."""

    def take(self, values: Any, rows: np.ndarray | None) -> np.ndarray:
        return to_host(values if rows is None else values[mx.array(rows)])

    def project(self, values: Any, matrix: np.ndarray) -> np.ndarray:
        return to_host(values.astype(mx.float32) @ mx.array(matrix))


MLX = MlxArrays()
