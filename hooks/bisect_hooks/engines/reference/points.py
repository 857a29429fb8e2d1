"""A point of the reference beside the side's rows, and its allowance as twins measure it.

No formula knows what a new kind of layer may honestly lose, so twins measure it. A row may be off by MARGIN
times as much as the twins are, in that row or in the tensor's median row. Two twins are drawn before a row is
blamed, and six if it is close. A twin that overflows gives way to one in float32. The few operations between
the layers have no twin, and get 4 u.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from bisect_hooks.core.distance import CEILING, COARSE_CEILING, distance, median
from bisect_hooks.engines.reference.side import Given

Key = tuple[int | None, str]  # layer and tensor
LEAST_ROUNDINGS = 1.5  # in u: a point that is nearer than this needs no twin
MARGIN = 3  # an allowance over the twins' largest error
FLIP = 10  # over the median row's error: a twin that is this far off in a row has made another choice there


@dataclass
class Point:
    key: Key
    given: Given
    expected: np.ndarray  # [row, channel]
    scale: np.ndarray  # [row]
    floor: np.ndarray  # [row]: under this, no twin is needed
    whole_numbers: bool  # such as the experts that were chosen
    usual: float = 0.0  # the twins' error in the median row, in this pass or an earlier one
    # [row]: whether the side recorded all points there. Any other row of a long prompt can only raise a suspicion.
    in_full: np.ndarray | bool = True
    errors: np.ndarray = field(init=False)
    _twin_errors: np.ndarray = field(init=False)
    _undecided: np.ndarray = field(init=False)
    _ceiling: float = field(init=False, default=CEILING)

    def __post_init__(self) -> None:
        self.errors = self.errors_of(self.given.values)
        self._twin_errors = np.zeros(len(self.scale))
        self._undecided = np.zeros(len(self.scale), bool)

    def errors_of(self, values: np.ndarray) -> np.ndarray:
        return distance(self.expected, values, self.scale)

    @property
    def allowances(self) -> np.ndarray:
        measured = np.minimum(MARGIN * np.maximum(self._twin_errors, self.usual), self._ceiling)
        return np.where(self._undecided & np.isfinite(self.errors), np.inf, np.maximum(measured, self.floor))

    @property
    def over(self) -> np.ndarray:
        return self.errors > self.allowances

    @property
    def failing(self) -> np.ndarray:
        return self.over & self.in_full

    def decide(self, positions: np.ndarray) -> None:
        """At these positions the side made the reference's own choice, so a near-tie excuses nothing."""
        self._undecided &= ~np.isin(self.given.positions, positions)

    def allow_coarse_rounding(self) -> None:
        """The twins' errors may then count for more. They still have to be measured."""
        self._ceiling = max(self._ceiling, COARSE_CEILING)

    def add_twin(self, values: np.ndarray, after_choice: bool, contrary: bool) -> None:
        """A twin that overflows says nothing. One that chooses otherwise shows a row in which either way is honest."""
        errors = np.nan_to_num(self.errors_of(values), nan=0.0, posinf=0.0)
        if self.whole_numbers:
            # With three scores level, the side may have gone one step further than this twin.
            changed = _count_of_others(values, self.expected)
            changed_by_side = _count_of_others(self.given.values, self.expected)
            self._undecided |= (changed > 0) & (changed_by_side <= 2 * changed + 1)
            return
        if after_choice:
            # Then most rows have ties, and the ceiling is a bound on rounding only.
            if median(errors) > CEILING / MARGIN:
                self._ceiling = np.inf
            typical = np.maximum(self.usual, self._twin_errors if contrary else 0.0)
            if not contrary and len(errors) > 2:
                typical = np.maximum(typical, median(errors))
            flipped = errors > np.where(
                contrary | (typical > 0), np.maximum(FLIP * typical, self.floor), CEILING
            )
            self._undecided |= flipped
            errors = np.where(flipped, 0.0, errors)
        self._twin_errors = np.maximum(self._twin_errors, errors)
        if not contrary and len(errors) > 1:
            self.usual = max(self.usual, median(self._twin_errors))


def _count_of_others(choices: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """[row]: how many of a row's choices are not among the expected."""
    counts = np.zeros(len(choices), np.int64)
    for row in np.flatnonzero((choices != expected).any(axis=1)):
        counts[row] = max(len(np.setdiff1d(choices[row], expected[row])), 1)
    return counts
