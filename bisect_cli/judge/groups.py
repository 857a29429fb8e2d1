"""A quantised weight, group by group. One wrong scale or zero point is lost in its row's error, but not in its group's.

Rounding scatters a group's values, and so does calibration. A wrong scale stretches them and a wrong zero point
shifts them. So a group's error is split into the part that a stretch and a shift explain, and the scatter.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bisect_cli.judge.rows import Compared
from bisect_cli.judge.weights import Distance
from bisect_hooks.core.distance import FLOOR, median
from bisect_hooks.core.formats import integer_format, widen
from bisect_hooks.core.storage import FLOAT8_STEP, QUANTIZER_MARGIN
from bisect_hooks.core.types import Weight

# In steps, as a root mean square. Rounding to the nearest step cannot pass 0.5, and a zero point that is
# one off gives 0.85 of a symmetric grid's step. Float grids are up to 2.3 times as coarse at their ends.
SYSTEMATIC_STEPS = {"int": 0.6, "float": 0.9}
# Noise puts 2 of a group's n dimensions into the stretch and the shift, and n is 16 or more.
OVER_SCATTER = 1.5
UNRELATED = 0.9  # over the whole weight: values in another order are 1.4 from their own
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Groups:
    """Sums over each group's true values x and errors d. All are [row, group]."""

    size: int
    counts: np.ndarray  # [group]: the last may be short
    steps: np.ndarray
    x: np.ndarray
    xx: np.ndarray
    d: np.ndarray
    xd: np.ndarray
    dd: np.ndarray
    most: float  # systematic error, in steps

    @classmethod
    def of(cls, true: np.ndarray, actual: np.ndarray, format: str) -> Groups:
        true, actual = (values.reshape(-1, values.shape[-1]) for values in (true, actual))
        bits, size = integer_format(format) or (32, None)
        width = true.shape[1]
        size = min(size or width, width)
        counts = np.diff(np.r_[np.arange(0, width, size), width])
        rows, parts = max(_BLOCK // width, 1), []
        with np.errstate(all="ignore"):
            for start in range(0, len(true), rows):
                x = widen(true[start : start + rows])
                x, d = (_in_groups(each, size) for each in (x, widen(actual[start : start + rows]) - x))
                ones = np.ones(size, np.float32)
                products = (np.einsum("rgv,rgv->rg", *pair) for pair in ((x, x), (x, d), (d, d)))
                parts.append([np.abs(x).max(-1), x @ ones, d @ ones, *products])
        peaks, x, d, xx, xd, dd = (np.concatenate(each).astype(np.float64) for each in zip(*parts))
        if format.startswith("fp8"):
            steps = FLOAT8_STEP * np.sqrt(xx / counts)
        else:
            shared = format.endswith("tensor") or ("x" in format and not format.endswith("x1"))
            levels = max(2 ** (bits - 1) - 1, 1)
            steps = np.broadcast_to(peaks.max() if shared else peaks, peaks.shape) / levels
        # Scales may be quantised in turn, which is coarse for the small ones.
        steps = np.fmax(steps, median(steps.ravel()[:: steps.size // 4096 + 1]))
        most = SYSTEMATIC_STEPS["int" if "int" in format or format.startswith("fp8") else "float"]
        return cls(size, counts, steps, x, xx, d, xd, dd, most)

    @property
    def honest(self) -> np.ndarray:
        """The norm of the largest error that rounding explains."""
        return QUANTIZER_MARGIN * self.steps * np.sqrt(self.counts)

    def systematic(self) -> np.ndarray:
        """The norm of the error that a stretch and a shift explain."""
        with np.errstate(all="ignore"):
            spread = self.xx - self.x**2 / self.counts
            along = np.nan_to_num((self.xd - self.x * self.d / self.counts) ** 2 / spread, posinf=0, neginf=0)
            return np.sqrt(np.clip(along + self.d**2 / self.counts, 0, self.dd))

    def systematic_limit(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            scatter = np.sqrt(np.fmax(self.dd - self.systematic() ** 2, 0))
        return np.fmax(self.most * self.steps * np.sqrt(self.counts), OVER_SCATTER * scatter)

    def stretched_or_shifted(self) -> np.ndarray:
        return self.systematic() > self.systematic_limit()


def along_groups(values: np.ndarray, format: str) -> tuple[np.ndarray, str]:
    """Turned, if the format's groups run down the columns."""
    if format.endswith("x1") and values.ndim > 1:
        return values.swapaxes(-1, -2), format.removesuffix("x1")
    return values, format


def compare_groups(layer: int | None, name: str, true: Weight, weight: Weight) -> Distance:
    """For a weight whose quantiser is known."""
    if true.values.shape != weight.values.shape:
        return Distance(np.inf)
    (expected, _), (actual, format) = (along_groups(w.values, weight.format) for w in (true, weight))
    groups = Groups.of(expected, actual, format)
    lengths, gaps, honest = (np.sqrt(each.sum(1)) for each in (groups.xx, groups.dd, groups.honest**2))
    gaps = np.where(np.isfinite(lengths), np.nan_to_num(gaps, nan=np.inf, posinf=np.inf), 0)
    scale = np.fmax(lengths, max(median(lengths), 1e-30))
    honest = np.fmax(honest, FLOOR * scale)
    error = float(np.linalg.norm(gaps) / max(float(np.linalg.norm(np.nan_to_num(lengths))), 1e-30))

    with np.errstate(all="ignore"):
        systematic, limits = groups.systematic(), groups.systematic_limit()
        excess = np.nan_to_num(systematic / limits)
    if by_group := excess.max() > max(1, (gaps / honest).max()):
        row, group = np.unravel_index(np.argmax(excess), excess.shape)
        size = max(groups.xx[row, group] ** 0.5, limits[row, group])
        gap, allowed = systematic[row, group], limits[row, group]
    else:
        row = np.argmax(gaps / honest)
        size, gap, allowed = scale[row], gaps[row], honest[row]
    index = np.array([row])
    x, y = (widen(values[np.unravel_index(index, values.shape[:-1])]) for values in (expected, actual))
    sizes = np.array([size])
    worst = Compared(layer, name, 0 * index, index, x, y, sizes, gap / sizes, allowed / sizes, weight.format)
    found = Distance(error, worst)
    if found.failing and not by_group and excess.max() <= 1 and error < UNRELATED:
        return replace(found, scattered=np.flatnonzero(gaps > honest))
    return found


def computes_alike(true: Weight, weight: Weight, rows: np.ndarray, inputs: np.ndarray) -> bool:
    """Whether these rows of a calibrated weight make no more error on `inputs` [token, in] than rounding would."""
    if inputs.shape[1] != true.values.shape[-1]:
        return False
    expected, actual = (widen(w.values.reshape(-1, w.values.shape[-1])[rows]) for w in (true, weight))
    groups = Groups.of(true.values, weight.values, weight.format)
    energy = _in_groups(np.square(inputs).sum(0, keepdims=True), groups.size)[0].sum(-1)
    honest = QUANTIZER_MARGIN**2 * groups.steps[rows] ** 2 @ energy
    made = np.square(inputs @ (actual - expected).T).sum(0)
    return bool(made.sum() <= honest.sum())


def are_few(rows: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether the rows are under half of each expert's. A mistake in packing or mapping spoils them all."""
    return bool(2 * np.bincount(rows // shape[-2]).max() < shape[-2])


def _in_groups(values: np.ndarray, size: int) -> np.ndarray:
    if short := -values.shape[1] % size:
        values = np.pad(values, ((0, 0), (0, short)))
    return values.reshape(len(values), -1, size)
