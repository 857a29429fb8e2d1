"""Rules on the accumulated error between the two sides: the plain one, drift, and the safety net.

The safety net objects when the median row's drift is far over the local errors so far. It is not used with
the reference, which has judged every module, and some of whose healthy models amplify rounding far more.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from bisect_cli.judge.rows import Compared
from bisect_hooks.core.distance import FLOOR, median
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.row_blocks import block_by_block

# Drift has no tight rule. A healthy operation can multiply the error that it is given several times over.
JUMP = 10.0
FIRST_ROUNDINGS = 16  # in u: eager attention with large scores
GROSS = 0.9  # unrelated rows are 1.4 apart, and a row of zeros is 1
WHOLE_MODEL = 0.5  # for logits with no layer to go by: honest 4-bit weights, which may be unseen, reach 0.34
# Healthy drift is 0.6 times the root sum of squares of the local errors, and 6.8 times on a one-token prompt.
DRIFT_BOUND = 30.0
DRIFT_BOUND_FLOOR = 1e-4


@dataclass(frozen=True)
class PlainRule:
    """A fixed relative error for each row, or numpy's `allclose` for each value."""

    threshold: float | None = None
    atol: float | None = None
    rtol: float | None = None

    def apply(self, compared: Compared) -> Compared:
        if self.threshold is not None:
            return replace(compared, allowances=np.full(len(compared.errors), self.threshold))
        gaps, limits = block_by_block(self._worst_values)(compared.expected, compared.actual).T
        errors = np.where(np.isfinite(compared.errors), gaps, compared.errors)
        return replace(compared, errors=errors, allowances=np.nan_to_num(limits))

    def _worst_values(self, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """[row, 2]: the gap and the limit of the value that is furthest over its limit."""
        with np.errstate(all="ignore"):
            limits = (self.atol or 0.0) + (self.rtol or 0.0) * np.abs(expected, dtype=np.float64)
            gaps = np.abs(actual - expected)
            worst = np.arange(len(gaps)), np.argmax(np.nan_to_num(gaps / limits), axis=1)
        return np.column_stack([gaps[worst], limits[worst]])


@dataclass
class Jumps:
    """With no referee: an error far above all that came before it. Give it one sequence's tensors in order."""

    format: str  # the narrower of the two sides'
    _earlier: dict[int, float] = field(default_factory=dict)  # by step: the largest error so far

    def apply(self, compared: Compared, known: float = 0.0) -> Compared:
        """`known` is error that is accounted for, such as that of quantised weights."""
        before = np.array(
            [max(self._earlier.get(step, 0.0), self._earlier.get(0, 0.0)) for step in compared.steps]
        )
        own = FIRST_ROUNDINGS * max(roundoff(self.format), roundoff(compared.format)) + JUMP * known
        allowances = np.maximum(JUMP * before + own, FLOOR)
        # Once the error is large, only a row that has nothing left of A's still stands out.
        allowances = np.minimum(allowances, np.maximum(GROSS, 3 * before + JUMP * known))
        for step in np.unique(compared.steps).tolist():
            errors = np.nan_to_num(compared.errors[compared.steps == step], nan=0, posinf=1)
            self._earlier[step] = max(self._earlier.get(step, 0.0), float(errors.max()))
        return replace(compared, allowances=allowances)


@dataclass
class DriftBound:
    """The safety net under replay: the local errors so far must be able to add up to the drift."""

    _squares: np.ndarray = field(default_factory=lambda: np.zeros(2))  # prefill, decode

    def add(self, local: Compared | float) -> None:
        if isinstance(local, Compared):
            self._squares += [median(local.errors[rows]) ** 2 for rows in (local.steps == 0, local.steps > 0)]
        else:
            self._squares += local**2

    def apply(self, drift: Compared) -> Compared:
        # Decode attends to what prefill made, and so inherits its errors.
        limits = DRIFT_BOUND * np.sqrt(np.cumsum(self._squares)) + DRIFT_BOUND_FLOOR
        allowances = drift.allowances.copy()
        for rows, limit in zip((drift.steps == 0, drift.steps > 0), limits):
            if median(np.minimum(drift.errors[rows], 1e9)) > limit:
                allowances[rows] = limit
        return replace(drift, allowances=allowances)
