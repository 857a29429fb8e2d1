"""Random tensors in the place of real ones. Of each, only the mean and the spread are kept, as powers of two."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bisect_cli.shrinking.checkpoint import Checkpoint, Tensor

_SAMPLE = 1 << 16  # values, to measure a tensor by
_LEAST_SPREAD = 2.0**-7  # so that a tensor of zeros is replaced too


def randomised(
    checkpoint: Checkpoint, seed: int, shapes: Mapping[str, tuple[int, ...]] | None = None
) -> Checkpoint:
    """A tensor's values follow from its name, so two checkpoints that were equal stay equal."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        generator = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
        tensors[name] = Tensor(_like(tensor.source, shapes[name] if shapes else tensor.shape, generator))
    return replace(checkpoint, tensors=tensors)


def _like(real: np.ndarray, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    sample = real.reshape(-1)[:: real.size // _SAMPLE | 1]
    if real.dtype.kind in "iub":  # packed weights, or a table of indices
        low, high = sample.min(initial=0), sample.max(initial=0)
        return np.asarray(generator.integers(low, high, shape, real.dtype, endpoint=True))
    sample = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0) if real.size else np.zeros(1)
    mean = _power_of_two(sample.mean())
    spread = _power_of_two(sample.std()) or abs(mean) / 8 or _LEAST_SPREAD
    if len(shape) > 1:  # with fewer inputs, each weighs more, so that the outputs keep their size
        spread *= math.sqrt(real.shape[-1] / max(shape[-1], 1))
    values = mean + spread * generator.standard_normal(shape, np.float32)
    if sample.min() > 0:  # such as a scale
        values = np.abs(values)
    largest = _power_of_two(np.abs(sample).max()) if real.itemsize == 1 else np.inf  # float8 has little room
    return np.asarray(np.clip(values, -largest / 2, largest / 2)).astype(real.dtype)


def _power_of_two(value: float) -> float:
    return math.copysign(2.0 ** round(math.log2(abs(value))), value) if value else 0.0
