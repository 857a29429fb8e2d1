"""The mistake in a quantised weight whose groups hold the right codes: a scale, a zero point, or the group size."""

from __future__ import annotations

import numpy as np

from bisect_cli.judge.causes.hypothesis import LEFT_OVER, listed, number
from bisect_cli.judge.groups import Groups, along_groups
from bisect_cli.judge.results import Cause
from bisect_hooks.core.formats import widen
from bisect_hooks.core.types import Weight

_ADVICE = "Quantise this weight again, or check how its scales and zero points are stored."
_ALIKE = 0.1  # factors that are this near to their median are one factor
_MISSES = 0.02  # of the groups: calibration scatters a few as far as a mistake would
_FEWEST_GROUPS = 32  # by which to tell a pattern from chance
_RATIOS = (2, 4, 8, 1 / 2, 1 / 4, 1 / 8)  # of the group size that was used to the right one


def group_cause(true: Weight, weight: Weight, subject: str) -> Cause | None:
    """Undoing the mistake must leave only rounding, in the whole weight."""
    (expected, _), (actual, format) = (along_groups(w.values, weight.format) for w in (true, weight))
    groups = Groups.of(expected, actual, format)
    wrong = groups.stretched_or_shifted()
    if not wrong.any() or not np.isfinite(groups.dd).all():
        return None
    gains, shifts = 1 + np.nan_to_num(groups.xd / groups.xx), groups.d / groups.counts
    # A stretched group's rounding is stretched with it.
    after_gain = np.fmax(groups.dd - np.nan_to_num(groups.xd**2 / groups.xx), 0)
    after_shift = np.fmax(groups.dd - groups.d**2 / groups.counts, 0)
    sizes = np.sqrt(groups.xx)

    def mends(left: np.ndarray, scaled_by: np.ndarray | float) -> bool:
        over = np.sqrt(left) > groups.honest * np.abs(scaled_by)
        gone = left[wrong].sum() <= (2 * LEFT_OVER) ** 2 * groups.dd[wrong].sum()
        return bool(gone and over[wrong].mean() <= _MISSES and over.mean() <= _MISSES)

    where = _where(wrong, groups.size)
    keeps_shape = np.median((np.sqrt(after_gain) / np.abs(gains * sizes))[wrong]) < LEFT_OVER
    if keeps_shape and mends(after_gain, np.fmax(np.abs(gains), 1)):
        if ratio := _ratio_of_sizes(widen(expected), gains, groups.size):
            claim = f"the scales of groups of {groups.size / ratio:g}, and is read in groups of {groups.size}"
            return Cause(kind="weights", evidence=f"{subject} has {claim}.", advice="Correct the group size.")
        claim = (
            f"a wrong scale {where}: its values there are {_about(gains[wrong])} times what they should be"
        )
    elif mends(after_shift, 1.0):
        claim = f"a wrong zero point {where}: its values there are shifted by {_about(shifts[wrong])}"
    else:
        return None
    return Cause(kind="weights", evidence=f"{subject} has {claim}.", advice=_ADVICE)


def _where(wrong: np.ndarray, size: int) -> str:
    rows, columns = np.nonzero(wrong)
    if len(rows) == 1:
        first = int(columns[0]) * size
        return f"in row {rows[0]}" + (
            f", columns {first} to {first + size - 1}" if wrong.shape[1] > 1 else ""
        )
    if 2 * len(set(rows)) > len(wrong):
        return f"in {'all' if wrong.all() else f'{len(rows):,} or more'} of its {wrong.size:,} groups"
    return f"in {listed('row', np.unique(rows))}"


def _about(values: np.ndarray) -> str:
    usual = float(np.median(values))
    if np.quantile(np.abs(values - usual), 1 - _MISSES) <= _ALIKE * abs(usual):
        return f"{usual:.2g}"
    return f"{number(float(f'{values.min():.2g}'))} to {number(float(f'{values.max():.2g}'))}"


def _ratio_of_sizes(true: np.ndarray, gains: np.ndarray, size: int) -> float | None:
    """A group's scale goes by its peak. With another group size, its codes meet the scale of another group."""
    if true.shape[-1] % size or np.std(gains) < _ALIKE * np.mean(gains):
        return None
    for ratio in _RATIOS:
        written = size / ratio
        if written < 8 or written % 1 or true.size % written:
            continue
        peaks = np.abs(true.reshape(-1, int(written))).max(-1)
        count = min(gains.size, len(peaks))
        own = (
            np.abs(true.reshape(-1, size)).max(-1)
            if ratio > 1
            else peaks[(np.arange(count) * ratio).astype(int)]
        )
        predicted, seen = np.log(peaks[:count] / own[:count]), np.log(gains.ravel()[:count])
        if count >= _FEWEST_GROUPS and np.median(np.abs(predicted - seen)) < np.median(np.abs(seen)) / 1.5:
            return ratio
    return None
