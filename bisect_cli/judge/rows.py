"""Rows of a tensor across steps, and the one measure of distance between two sets of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bisect_cli.judge.results import Detail, Value
from bisect_hooks.core.distance import distance, norms, scales
from bisect_hooks.core.names import BY_HEAD
from bisect_hooks.core.row_blocks import take_rows

_VALUES_SHOWN = 4


@dataclass(frozen=True)
class Table:
    steps: np.ndarray  # [row]
    positions: np.ndarray  # [row]
    values: np.ndarray  # [row, channel], float32
    format: str = "float32"


def align(
    steps: np.ndarray,
    positions: np.ndarray,
    other_steps: np.ndarray,
    other_positions: np.ndarray,
    exact: bool = False,
) -> np.ndarray:
    """For each row, the other's row of that position from the same step, else the latest before it; else -1."""
    if not len(other_steps):
        return np.full(len(steps), -1)
    keys = (other_positions.astype(np.int64) << 32) + other_steps
    order = np.argsort(keys, kind="stable")
    before = np.searchsorted(keys[order], (positions.astype(np.int64) << 32) + steps, side="right") - 1
    found = order[before]
    usable = (before >= 0) & (other_positions[found] == positions)
    return np.where(usable & (other_steps[found] == steps) if exact else usable, found, -1)


@dataclass(frozen=True)
class Compared:
    """One tensor of one sequence, beside what it should have been."""

    layer: int | None
    tensor: str
    steps: np.ndarray  # [row]
    positions: np.ndarray  # [row]
    expected: np.ndarray  # [row, channel]
    actual: np.ndarray  # [row, channel]
    scale: np.ndarray  # [row]
    errors: np.ndarray  # [row]
    allowances: np.ndarray  # [row]
    format: str = "float32"  # the narrowest in which the side worked on it

    @property
    def failing(self) -> np.ndarray:
        return self.errors > self.allowances

    def first_failing(self) -> int:
        rows = np.flatnonzero(self.failing)
        return int(rows[np.lexsort((self.positions[rows], self.steps[rows]))[0]])

    def only(self, rows: np.ndarray) -> Compared:
        return replace(
            self,
            steps=self.steps[rows],
            positions=self.positions[rows],
            expected=self.expected[rows],
            actual=self.actual[rows],
            scale=self.scale[rows],
            errors=self.errors[rows],
            allowances=self.allowances[rows],
        )

    def allowing(self, allowances: np.ndarray) -> Compared:
        return replace(self, allowances=allowances)

    def excusing(self, rows: np.ndarray) -> Compared:
        return self.allowing(np.where(rows, np.inf, self.allowances))

    def reproduced_by(self, candidate: np.ndarray) -> bool:
        """Whether `candidate` [row, channel] is the side's tensor to within rounding, in every judged row."""
        scale = np.maximum(self.scale, np.nan_to_num(norms(self.actual), posinf=0))
        judged = ~np.isnan(self.errors)
        return bool(np.all(distance(candidate, self.actual, scale)[judged] <= self.allowances[judged]))

    def detail(self, row: int, head_dim: int | None) -> Detail:
        expected, actual = self.expected[row].astype(np.float64), self.actual[row].astype(np.float64)
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf)
            heads = []
            if self.tensor in BY_HEAD and head_dim and len(gaps) % head_dim == 0:
                by_head = gaps.reshape(-1, head_dim)
                heads = norms(by_head) / self.scale[row] * len(by_head) ** 0.5
        worst = np.argpartition(-gaps, min(_VALUES_SHOWN, len(gaps)) - 1)[:_VALUES_SHOWN]
        return Detail(
            position=int(self.positions[row]),
            heads=[float(f"{error:.3g}") for error in heads],
            values=[
                Value(
                    channel=channel,
                    expected=float(f"{expected[channel]:.7g}"),
                    actual=float(f"{actual[channel]:.7g}"),
                )
                for channel in sorted(worst.tolist(), key=lambda channel: -gaps[channel])
            ],
        )


def pair(layer: int | None, tensor: str, a: Table, b: Table) -> Compared | None:
    """B's rows beside A's, with nothing failing until a rule sets the allowances. None if no row has a partner."""
    partners = align(b.steps, b.positions, a.steps, a.positions)
    rows = np.flatnonzero(partners >= 0)
    if not len(rows) or a.values.shape[1] != b.values.shape[1]:
        return None
    expected, actual = take_rows(a.values, partners[rows]), take_rows(b.values, rows)
    scale = scales(norms(expected))
    errors = distance(expected, actual, scale)
    # Here neither side is the referee, so a row that only A lost is a difference too.
    errors[np.isnan(errors) & np.isfinite(norms(actual))] = np.inf
    steps, positions, never = b.steps[rows], b.positions[rows], np.full(len(rows), np.inf)
    return Compared(layer, tensor, steps, positions, expected, actual, scale, errors, never, b.format)
