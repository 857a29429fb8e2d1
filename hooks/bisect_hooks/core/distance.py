"""The one measure of distance between two sets of rows, and the bounds of every allowance."""

from __future__ import annotations

import numpy as np

from bisect_hooks.core.row_blocks import block_by_block

FLOOR = 2e-5  # healthy float32 stays near 1e-6; the exact GELU in place of the tanh form gives 2e-4
CEILING = 0.1  # honest bfloat16 attention reaches 0.063; real precision bugs start at 0.23
COARSE_CEILING = 0.5  # where operands are rounded to 8 bits or fewer, which by itself can pass CEILING


@block_by_block
def norms(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("rc,rc->r", values, values)).astype(np.float64)
        if np.isinf(lengths).any():  # finite values whose squares float32 cannot hold
            lengths = np.linalg.norm(values.astype(np.float64), axis=1)
    return lengths


def median(values: np.ndarray) -> float:
    finite = np.sort(values[np.isfinite(values)])
    return float(finite[(len(finite) - 1) // 2] + finite[len(finite) // 2]) / 2 if len(finite) else 0.0


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def scales(lengths: np.ndarray) -> np.ndarray:
    """What a row's error is relative to: its own norm, or the median row's, so a tiny row raises no alarm."""
    return np.maximum(lengths, max(median(lengths), 1e-30))


@block_by_block
def distance(expected: np.ndarray, actual: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """[row]: NaN where nothing finite was expected, so nothing can be said; infinite where only `actual` is not."""
    with np.errstate(all="ignore"):
        errors = norms(actual - expected) / scale
    return np.where(np.isfinite(scale), np.where(np.isfinite(errors), errors, np.inf), np.nan)
