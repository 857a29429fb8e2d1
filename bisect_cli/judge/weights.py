"""Weights, tensor by tensor, against what their number format can honestly cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bisect_cli.judge.rows import Compared
from bisect_hooks.core.distance import FLOOR, distance, median, norms
from bisect_hooks.core.formats import integer_format, roundoff, widen
from bisect_hooks.core.names import NORMS
from bisect_hooks.core.storage import QUANTIZER_MARGIN, CommonFactor, storage_error
from bisect_hooks.core.types import Fingerprint, Weight

SAME_SKETCH = 1e-5  # two float32 sums of the same numbers, in another order, differ by about 1e-6
CALIBRATION_MARGIN = 1.5  # of the allowance. GPTQ takes a few rows of SmolLM2 to 5, and those need inputs
SKETCH_MARGIN = 2.0  # a sketch only estimates a distance
_BLOCK = 1 << 22


@dataclass(frozen=True)
class Distance:
    """How far a weight is from its reference."""

    error: float  # over the whole tensor
    worst: Compared | None = None  # the row that is furthest over its allowance; its position is its index
    allowance: float = FLOOR  # for the whole tensor, where no row is to blame
    # The rows that fail, if all do so only as calibration might make them.
    scattered: np.ndarray | None = None

    @property
    def failing(self) -> bool:
        return self.error > self.allowance if self.worst is None else bool(self.worst.failing.any())

    @property
    def is_past_calibration(self) -> bool:
        """It fails, and by more than calibration commonly moves a weight."""
        if self.scattered is None or self.worst is None:
            return self.failing
        return bool((self.worst.errors > CALIBRATION_MARGIN * self.worst.allowances).any())


def compare_weight(
    layer: int | None, name: str, reference: Weight, weight: Weight, norm_offset: float
) -> Distance:
    if reference.values.shape != weight.values.shape:
        return Distance(np.inf)
    offset = np.float32(norm_offset if name in NORMS else 0)
    expected, actual = (
        w.values.reshape(-1, w.values.shape[-1] if w.values.ndim else 1) for w in (reference, weight)
    )
    step = max(_BLOCK // expected.shape[1], 1)
    is_quantised = integer_format(weight.format) is not None
    lengths, own_lengths, gaps, honest = np.zeros((4, len(expected)))
    for start in range(0, len(expected), step):
        rows = slice(start, start + step)
        block = widen(expected[rows]) + offset
        with np.errstate(all="ignore"):
            own = widen(actual[rows]) + offset
            lengths[rows], gaps[rows] = norms(block), norms(own - block)
            if is_quantised:
                own_lengths[rows] = norms(own)
        honest[rows] = storage_error(block, weight.format)
        if reference.format != weight.format and integer_format(reference.format):
            honest[rows] += storage_error(block, reference.format)
    gaps = np.where(np.isfinite(lengths), np.nan_to_num(gaps, nan=np.inf, posinf=np.inf), 0)
    scale = np.fmax(lengths, max(median(lengths), 1e-30))
    allowances = np.fmax(np.fmax(honest, median(honest)) / scale, FLOOR)
    row = np.array([np.argmax(np.nan_to_num(gaps / scale / allowances))])
    pair = widen(expected[row]) + offset, widen(actual[row]) + offset
    errors = distance(*pair, scale[row])
    worst = Compared(layer, name, 0 * row, row, *pair, scale[row], errors, allowances[row], weight.format)
    error = float(np.linalg.norm(gaps) / max(float(np.linalg.norm(np.nan_to_num(lengths))), 1e-30))
    if is_quantised and not worst.failing.any():
        factor = CommonFactor.of(lengths, own_lengths, gaps)
        if factor.failing:
            return Distance(error, allowance=factor.allowed)
    return Distance(error, worst)


def has_same_values(reference: Weight, weight: Weight) -> bool:
    """Up to rounding and an added constant, in any order."""
    if reference.values.size != weight.values.size:
        return False
    expected, actual = (widen(w.values).reshape(1, -1) for w in (reference, weight))
    honest = storage_error(actual, weight.format)[0] + FLOOR * norms(actual)[0]
    expected, actual = np.sort(expected), np.sort(actual)
    return bool(norms((actual - actual.mean()) - (expected - expected.mean()))[0] <= honest)


def is_shifted(reference: Weight, weight: Weight) -> bool:
    """One added constant is most of the difference, and with it every row is as near as it should be."""
    expected = widen(reference.values)
    difference = widen(weight.values) - expected
    shift = difference.mean()
    if not abs(shift) > difference.std():
        return False
    shifted = replace(reference, values=expected + shift)
    return not compare_weight(None, "", shifted, weight, 0.0).failing


def sketch_distance(expected: np.ndarray | Fingerprint, actual: Fingerprint) -> float:
    first, second = (
        np.array(s.sketch, float) if isinstance(s, Fingerprint) else s for s in (expected, actual)
    )
    if first.shape != second.shape or not np.array_equal(np.isfinite(first), np.isfinite(second)):
        return np.inf
    first, second = np.nan_to_num(first, posinf=0, neginf=0), np.nan_to_num(second)
    return float(np.linalg.norm(second - first) / max(float(np.linalg.norm(first)), 1e-30))


def compare_fingerprints(expected: Fingerprint, actual: Fingerprint) -> Distance:
    """For weights that are out of reach. Without the values, a group's peak is taken as four times its mean."""
    error = sketch_distance(expected, actual) if expected.shape == actual.shape else np.inf
    formats = {expected.format, actual.format}
    honest = sum(roundoff(f) * (8 * QUANTIZER_MARGIN if integer_format(f) else 2) for f in formats)
    return Distance(error, None, max(SKETCH_MARGIN * honest, FLOOR))
