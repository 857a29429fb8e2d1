"""A hypothesis, and the one test that each has to pass.

Unchanged, the operation must give the referee's tensor. Changed, it must give each failing row to within its
allowance. Of several that pass, the closest is reported, and one with fitted numbers must be closer than one
without. A change that would also have spoilt healthy rows is marked "not in every row".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bisect_cli.judge.results import Attended
from bisect_cli.judge.rows import Compared
from bisect_cli.runs import runs
from bisect_hooks.core.distance import norms, rms

MOST_ROWS, FEWEST_ROWS = 48, 8
BUDGET = 1 << 18  # values that one hypothesis works on, which sets the number of rows between those two
# Of the error. Honest rounding is at most a quarter of an allowance, so a true cause passes.
LEFT_OVER = 1 / 3
CHANCE_MISSES = 0.15  # of the rows, for a rounding: a sum in another order tips a few the other way
NOISE = 0.05  # of an allowance: fits that are closer than this are equally good
PRICE = 1.15  # how much closer a fit must be for each degree of freedom


@dataclass(frozen=True)
class Hypothesis:
    kind: str
    claim: str  # a sentence, without its full stop
    advice: str
    values: np.ndarray  # [row, channel]: what the side would have if the claim were true
    # 0: nothing was fitted; 1: one number; 2 or more: a number for each head, row or channel.
    freedom: int = 0
    rounds: bool = False
    attended: Attended | None = None


@dataclass(frozen=True)
class Fit:
    hypothesis: Hypothesis
    left: float  # the error that remains in the failing rows, as a root mean square
    cost: float
    everywhere: bool  # false if some healthy rows would have failed too


@dataclass(frozen=True)
class Sample:
    """A sample of a faulty tensor's rows, failing and healthy, in order of step and position."""

    rows: Compared
    index: np.ndarray  # [row]: places among all the tensor's rows
    who: str = "B"
    other: str = "A"

    @classmethod
    def of(cls, whole: Compared, work: int, who: str, other: str) -> Sample:
        """`work` is the number of values that one row takes."""
        count = int(np.clip(BUDGET // max(work, 1), FEWEST_ROWS, MOST_ROWS))
        order = np.lexsort((whole.positions, whole.steps))
        failing = np.flatnonzero(whole.failing[order])
        healthy = np.flatnonzero(
            (whole.errors <= whole.allowances)[order] & np.isfinite(whole.allowances[order])
        )
        worst = failing[[np.argmax(whole.errors[order][failing])]]
        chosen = [failing[: count // 4], worst, _spread(failing, count // 2), _spread(healthy, count // 4)]
        index = order[np.unique(np.concatenate(chosen))]
        return cls(whole.only(index), index, who, other)

    @cached_property
    def failing(self) -> np.ndarray:
        return np.flatnonzero(self.rows.failing)

    @property
    def first(self) -> int:
        return int(self.failing[0])

    def take(self, tensors: Mapping[str, np.ndarray], name: str) -> np.ndarray:
        return tensors[name][self.index]

    def is_referee(self, values: np.ndarray) -> bool:
        """Whether an operation, unchanged, gives the referee's tensor. If not, changing it shows nothing."""
        rows = self.rows
        return values.shape == rows.expected.shape and bool(
            np.all(norms(values - rows.expected) / rows.scale <= rows.allowances)
        )

    def gaps(self, values: np.ndarray) -> np.ndarray:
        """[row]: the distance to the side's tensor. Two rows that both overflow are compared where neither did."""
        actual = self.rows.actual
        difference, lengths = values - actual, norms(actual)
        if not np.isfinite(difference).all():
            ours, theirs = np.isfinite(values), np.isfinite(actual)
            difference, lengths = np.where(ours & theirs, difference, 0), norms(np.where(theirs, actual, 0))
            difference[ours.all(1) != theirs.all(1)] = np.inf
        return np.nan_to_num(
            norms(difference) / np.maximum(self.rows.scale, lengths), nan=np.inf, posinf=np.inf
        )

    def misfit(self, values: np.ndarray) -> float:
        return rms(self.gaps(values)[self.failing])

    def test(self, hypothesis: Hypothesis) -> Fit | None:
        """It must give every failing row to within the allowance, and take away most of their error."""
        rows = self.rows
        if hypothesis.values.shape != rows.actual.shape:
            return None
        if hypothesis.kind != "overflow" and not np.isfinite(hypothesis.values[self.failing]).all():
            return None  # a fit that broke down must not pass for the side's NaN
        gaps = self.gaps(hypothesis.values)
        missed = gaps > rows.allowances
        may_miss = CHANCE_MISSES if hypothesis.rounds else 0.0
        if missed[self.failing].mean() > may_miss:
            return None
        met = self.failing[~missed[self.failing]]
        left = rms(gaps[met])
        if left > LEFT_OVER * rms(self._errors[met]):
            return None
        everywhere = missed.mean() <= may_miss
        # One row fits many a fitted number, so there a claim that the healthy rows deny loses a tie.
        freedom: float = hypothesis.freedom
        if not everywhere:
            freedom += 1.5 if len(self.failing) == 1 else 1
        cost = max(rms(gaps[met] / rows.allowances[met].clip(1e-30)), NOISE) * PRICE**freedom
        return Fit(hypothesis, left, cost, bool(everywhere))

    def best(self, hypotheses: Iterable[Hypothesis]) -> Fit | None:
        """The closest for its freedom; of equals, the first."""
        return min(filter(None, map(self.test, hypotheses)), key=lambda fit: fit.cost, default=None)

    def factor(self, part: np.ndarray, rest: np.ndarray | float = 0.0) -> float:
        """The k for which k * part + rest is nearest to the failing rows."""
        scale = self.rows.scale[self.failing, None]
        x, y = part[self.failing] / scale, (self.rows.actual - rest)[self.failing] / scale
        return float(np.vdot(x, y) / np.vdot(x, x))

    def tune(self, make: Callable[[float], np.ndarray], low: float, high: float) -> float:
        return minimize(lambda value: self.misfit(make(value)), low, high)

    @cached_property
    def _errors(self) -> np.ndarray:
        return self.gaps(self.rows.expected)


def minimize(misfit: Callable[[float], float], low: float, high: float) -> float:
    """The positive number with the least misfit: a coarse look on a logarithmic scale, then Brent's method."""
    from scipy.optimize import minimize_scalar  # slow to import, and an agreeing run never needs it

    def squared(log: float) -> float:
        return min(float(np.nan_to_num(misfit(float(np.exp(log))), nan=1e9)), 1e9) ** 2

    grid = np.linspace(np.log(low), np.log(high), 9)
    best = int(np.argmin([squared(log) for log in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    options = {"xatol": 1e-7, "maxiter": 24}
    return float(np.exp(minimize_scalar(squared, bounds=bounds, method="bounded", options=options).x))


def number(value: float) -> str:
    """Four digits, with no exponent on a large number."""
    return f"{float(f'{value:.4g}'):,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def times(factor: float) -> str:
    """With enough digits to tell it from 1."""
    return f"{factor:.6f}".rstrip("0").rstrip(".") if abs(factor - 1) < 0.01 else number(factor)


def listed(noun: str, numbers: np.ndarray, most: int = 4) -> str:
    """Such as "positions 0 to 3, 7"."""
    spans = [str(first) if first == last else f"{first} to {last}" for first, last in runs(numbers)]
    more = f" and others, {len(numbers):,} in all" if len(spans) > most else ""
    return f"{noun}{'s' * (len(numbers) != 1)} {', '.join(spans[:most])}{more}"


def _spread(items: np.ndarray, count: int) -> np.ndarray:
    return items if len(items) <= count else items[np.linspace(0, len(items) - 1, count).astype(int)]
