"""Which side is wrong, when one referee has judged both."""

from __future__ import annotations

import numpy as np

from bisect_cli.judge.rows import Compared, align
from bisect_hooks.core.distance import distance

# The same fault, met with inputs that have drifted apart, gives errors that differ by a multiple of that drift.
DRIFT_GAIN = 4.0


def shared(own: Compared, other: Compared | None) -> np.ndarray:
    """[row]: the failing rows in which the other side departs from the referee in the same way.

    Those are no difference between the sides: a convention of their library, or a fault that both have.
    """
    same = np.zeros(len(own.errors), bool)
    if other is None or other.actual.shape[1] != own.actual.shape[1]:
        return same
    partners = align(own.steps, own.positions, other.steps, other.positions)
    rows = np.flatnonzero(own.failing & (partners >= 0))
    theirs, scale = partners[rows], own.scale[rows]
    with np.errstate(all="ignore"):
        residuals = own.actual[rows] - own.expected[rows], other.actual[theirs] - other.expected[theirs]
        drift = distance(own.expected[rows], other.expected[theirs], scale)
        limit = np.maximum(own.allowances[rows], other.allowances[theirs])
        limit += np.minimum(DRIFT_GAIN * drift, 1) * np.minimum(own.errors[rows], other.errors[theirs])
        alike = distance(residuals[0], residuals[1], scale) <= limit
    lost = np.isinf(own.errors[rows])
    same[rows] = np.where(lost, np.isinf(other.errors[theirs]), alike & np.isfinite(other.errors[theirs]))
    return same


def fails_there_too(own: Compared, other: Compared | None) -> bool:
    """Whether the other side is also wrong in the row where this one first is."""
    if other is None:
        return False
    row = own.first_failing()
    there = (other.steps == own.steps[row]) & (other.positions == own.positions[row])
    return bool(other.failing[there].any())
