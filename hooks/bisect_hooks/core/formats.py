"""Number formats: their names, what they can hold, and bfloat16 without a library that knows it.

A format is a float type's name, or `int<bits>/<group>` for values that share one scale in groups along the
last axis (`int4/32`; `int8/row` when the group is the whole row). `uint8/row` has a zero point too: its grid runs
from the group's least value to its greatest. `nf4/64`, `fp4/16` and `fp8/row` scale a grid of floats. A scale may
also cover a block of rows and columns (`fp8/128x128`), or the whole `tensor`.

numpy has no bfloat16, so throughout this package **a uint16 array holds bfloat16 bits**. `widen` reads any of
the three storage types as float32.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

import numpy as np

FLOAT16_MAX = 65504.0
FLOATS = {
    "float64": 2.0**-53,
    "float32": 2.0**-24,
    "tf32": 2.0**-11,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float8_e4m3": 2.0**-4,
    "float8_e5m2": 2.0**-3,
}
STORED = {np.dtype(np.float32): "float32", np.dtype(np.float16): "float16", np.dtype(np.uint16): "bfloat16"}
_INTEGER = re.compile(r"(?:u?int|nf|fp)([1-9]\d?)/(?:(?:[1-9]\d{0,8}x)?([1-9]\d{0,8})|row|tensor)")


def is_format(name: str) -> bool:
    return name in FLOATS or _INTEGER.fullmatch(name) is not None


def integer_format(name: str) -> tuple[int, int | None] | None:
    """Bits and group size (None for a whole row) of a quantised format; None for a float."""
    match = _INTEGER.fullmatch(name)
    if match is None:
        return None
    # A float of 8 bits has 3 of mantissa: at its coarsest, it is like an integer of 5.
    bits = 5 if name.startswith("fp8") else int(match[1])
    return bits, int(match[2]) if match[2] and not name.endswith("x1") else None


@functools.lru_cache(maxsize=256)
def roundoff(name: str) -> float:
    """The unit roundoff u. For a quantised format, half a step over the largest value of the group."""
    name = _without_scale(name)
    integer = integer_format(name)
    return FLOATS[name] if integer is None else 2.0 ** -integer[0]


def _without_scale(name: str) -> str:
    """Scaling floats of 8 bits only keeps them in range. They round as they do alone."""
    return "float8_e4m3" if name.startswith("fp8/") else name


def coarsest(names: Iterable[str]) -> str:
    """Of two with the same roundoff, a grid is coarser than a float: its step goes by its group's peak."""
    return max(names, key=lambda name: (roundoff(name), name not in FLOATS), default="float32")


def widen(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return np.asarray(values, dtype=np.float32)


def bfloat16_bits(values: np.ndarray) -> np.ndarray:
    """Round float32 to the nearest bfloat16, ties to even."""
    bits = np.ascontiguousarray(values, dtype=np.float32).view(np.uint32)
    rounded = ((bits + (((bits >> 16) & 1) + np.uint32(0x7FFF))) >> 16).astype(np.uint16)
    return np.where(np.isnan(values), np.uint16(0x7FC0), rounded)


def round_to(values: np.ndarray, name: str) -> np.ndarray:
    """`values` as float32, after a round trip through the format (on a grid that just covers them, if quantised)."""
    name = _without_scale(name)
    if name == "bfloat16":
        return widen(values if values.dtype == np.uint16 else bfloat16_bits(values))
    values = widen(values)
    if name == "float16":
        with np.errstate(over="ignore"):
            return values.astype(np.float16).astype(np.float32)
    integer = integer_format(name)
    if integer is not None:
        step = _step(values, name, *integer)
        return np.rint(values / np.where(step == 0, 1, step)) * step
    if FLOATS[name] <= FLOATS["float32"]:
        return values
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.rint(mantissa / FLOATS[name]) * np.float32(FLOATS[name]), exponent)


def round_input(values: np.ndarray, name: str | None, range_: tuple[float, float] | None) -> np.ndarray:
    """As a kernel takes its input: cut to the range that a fixed scale covers, if any, and rounded."""
    values = values if range_ is None else np.clip(values, *range_)
    if name and range_ and name.startswith("int") and (integer := integer_format(name)):
        step = np.float32((range_[1] - range_[0]) / (2 ** integer[0] - 1))
        return np.rint(values / step) * step
    return round_to(values, name) if name else values


def has_ties(values: np.ndarray, name: str) -> np.ndarray:
    """[row]: whether a value is so nearly halfway between two steps that float32 may round it either way."""
    integer = integer_format(name)
    if integer is None:
        return np.zeros(len(values), bool)
    step = _step(values, name, *integer)
    steps = np.abs(values) / np.where(step == 0, 1, step)
    return (np.abs(steps % 1 - 0.5) <= 8 * FLOATS["float32"] * steps).any(axis=-1)


def quantization_step(values: np.ndarray, bits: int, group: int | None) -> np.ndarray:
    """For each value, the step of a symmetric grid that just covers its group."""
    width = values.shape[-1]
    group = min(group or width, width)
    peaks = np.maximum.reduceat(np.abs(values), np.arange(0, width, group), axis=-1)
    return np.repeat(peaks, group, axis=-1)[..., :width] / np.float32(max(2 ** (bits - 1) - 1, 1))


def _step(values: np.ndarray, name: str, bits: int, group: int | None) -> np.ndarray:
    has_zero_point = name.startswith("uint")
    return _range_step(values, bits, group) if has_zero_point else quantization_step(values, bits, group)


def _range_step(values: np.ndarray, bits: int, group: int | None) -> np.ndarray:
    """For each value, the step of a grid that just covers its group and zero."""
    width = values.shape[-1]
    group = min(group or width, width)
    starts = np.arange(0, width, group)
    high = np.maximum(np.maximum.reduceat(values, starts, axis=-1), 0)
    low = np.minimum(np.minimum.reduceat(values, starts, axis=-1), 0)
    return np.repeat(high - low, group, axis=-1)[..., :width] / np.float32(2**bits - 1)
