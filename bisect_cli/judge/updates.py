"""How much of an adapter's update a weight holds.

An update is often smaller than what rounding or quantising may do to a weight, so no allowance can tell that it is
gone. But its direction is known, and rounding is nearly independent of that direction. Projecting on it averages the
rounding away, over all of the weight's values.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bisect_hooks.core.distance import norms
from bisect_hooks.core.formats import integer_format, round_to, widen
from bisect_hooks.core.types import Weight

SIGMAS = 6  # of the projection's noise
SLACK = 0.04  # of the update: two roundings in a row, or one towards zero, are not quite independent of it
INTEGER_SLACK = 0.15  # quantisers also clip and calibrate
FAINT = 0.5  # with a margin wider than this, even half of the update could go unseen
_MOST_VALUES = 1 << 19
_PARTS = 4
_HALVES = ("bfloat16", "float16")


@dataclass(frozen=True)
class Share:
    """1 for a weight that holds the update once, and 0 for one without it."""

    factor: float
    noise: float  # the standard error of `factor`
    margin: float  # how far from 1 it may honestly be
    wrong: bool
    parts: tuple[float, ...] = ()  # the same for some runs of rows, if they differ
    kept: float = 1.0  # of the update, by an honest merge in this format

    @property
    def faint(self) -> bool:
        return self.margin > FAINT * self.kept


def stored_format(weight: Weight) -> str:
    """A merge that was saved in half precision stays as coarse when it is loaded in float32."""
    if weight.format != "float32":
        return weight.format
    some = widen(weight.values.reshape(-1)[:: weight.values.size // 4096 + 1])
    return next((half for half in _HALVES if np.array_equal(round_to(some, half), some)), "float32")


def share_of(update: np.ndarray, due: np.ndarray, actual: np.ndarray, format: str) -> Share | None:
    """`due` holds `update` once. `actual` is stored in `format`. None where nothing can be measured."""
    update, due, actual = (values.reshape(-1, values.shape[-1]) for values in (update, due, actual))
    rows = np.flatnonzero(update.any(axis=1))
    rows = rows[:: len(rows) * update.shape[1] // _MOST_VALUES + 1]
    update, due, actual = (widen(values[rows]) for values in (update, due, actual))
    if not len(rows) or not all(np.isfinite(values).all() for values in (update, due, actual)):
        return None
    direction, quantised = update, integer_format(format) is not None
    if quantised:  # a quantiser shrinks a row a little, so the row's own direction says nothing
        along = (update * due).sum(1) / np.maximum(norms(due) ** 2, 1e-30)
        direction = update - along[:, None] * due
    if norms(direction).sum() <= 0.1 * norms(update).sum():
        return Share(1.0, np.inf, np.inf, False)
    factor, noise = _project(actual - due, update, direction)

    # Added to a weight that is rounded already, an update below half a step is rounded away altogether.
    grid = "bfloat16" if quantised else format
    base = round_to(due - update, grid)

    def seen_for(given: float) -> float:
        return _project(round_to(base + given * update, grid) - due, update, direction)[0]

    margin = SIGMAS * noise + (INTEGER_SLACK if quantised else SLACK)
    if abs(factor - 1) <= margin:
        return Share(factor, noise, margin, False)
    kept = seen_for(1.0)
    if abs(factor - kept) <= margin:
        return Share(factor, noise, margin, False, kept=kept)
    runs = [run for run in np.array_split(np.arange(len(rows)), _PARTS) if len(run)]
    parts = [_project(actual[run] - due[run], update[run], direction[run]) for run in runs]
    uneven = any(abs(own - factor) > SIGMAS * own_noise + margin for own, own_noise in parts)
    given = factor
    if abs(kept - 1) > 0.01 and not quantised:
        for _ in range(8):  # towards the factor that, once rounded, is seen as this one
            given += factor - seen_for(given)
    return Share(given, noise, margin, True, tuple(own for own, _ in parts) if uneven else (), kept)


def _project(gap: np.ndarray, update: np.ndarray, direction: np.ndarray) -> tuple[float, float]:
    """1 plus the multiple of `update` that `gap` holds, and its standard error."""
    size = max(float((update * direction).sum(dtype=np.float64)), 1e-60)
    extra = float((gap * direction).sum(dtype=np.float64)) / size
    scatter = np.square((gap - np.float32(extra) * update) * direction, dtype=np.float64).sum()
    return 1 + extra, float(np.sqrt(scatter)) / size


def is_of_rank(gap: np.ndarray, rank: int) -> bool:
    """Whether most of a matrix lies in so few directions, which neither noise nor another weight does."""
    if gap.ndim != 2 or 4 * rank > min(gap.shape) or not np.isfinite(gap).all():
        return False
    probes = np.random.default_rng(0).standard_normal((gap.shape[0], rank), np.float32)
    basis = np.linalg.qr(gap @ (gap.T @ (gap @ (gap.T @ probes))))[0]
    touched = np.count_nonzero(norms(gap) > 0.1 * norms(gap).max())
    return bool(touched > 2 * rank and np.linalg.norm(basis.T @ gap) > 0.9 * np.linalg.norm(gap))
