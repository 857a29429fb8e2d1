"""A side of several ranks: whether their copies of a tensor agree, and whose channels are the wrong ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.allowance import ROUNDINGS
from bisect_cli.judge.rows import Compared, Table, align, pair
from bisect_hooks.core.distance import FLOOR, distance, norms, scales
from bisect_hooks.core.formats import roundoff


@dataclass(frozen=True)
class Held:
    """One rank's rows of a tensor `width` wide: a replica of all its channels, or those from `start` on."""

    rank: int
    start: int
    width: int
    table: Table

    @property
    def channels(self) -> slice:
        return slice(self.start, self.start + self.table.values.shape[1])


@dataclass(frozen=True)
class Dispute:
    """Replicas that should be equal, and are not."""

    rows: Compared  # the doubted replica beside the trusted one, failing where they differ
    doubted: Held
    trusted: Held
    wrong: tuple[int, ...]  # the ranks that are known to be wrong; none if nothing can tell


def dispute(layer: int | None, tensor: str, held: Sequence[Held], truth: Table | None) -> Dispute | None:
    """`truth` is what the whole tensor should be, to within drift. Without it, only a majority can decide."""
    replicas: dict[tuple[int, int], list[Held]] = {}
    for one in held:
        replicas.setdefault((one.start, one.channels.stop), []).append(one)
    for copies in replicas.values():
        apart = [rows for one in copies[1:] if (rows := _apart(layer, tensor, copies[0], one))]
        if apart:
            firsts = ((rows, rows.first_failing()) for rows in apart)
            place = min((int(rows.steps[row]), int(rows.positions[row])) for rows, row in firsts)
            return _settle(layer, tensor, copies, truth, place)
    return None


def wrong_rank(rows: Compared, held: Sequence[Held]) -> int | None:
    """The one rank, of several, whose channels are off in the worst row of the first step that fails."""
    in_step = np.flatnonzero(rows.failing & (rows.steps == rows.steps[rows.first_failing()]))
    row = in_step[np.argmax(rows.errors[in_step])]
    place, width, wrong = (int(rows.steps[row]), int(rows.positions[row])), rows.expected.shape[1], set()
    for one in held:
        if one.width == width and (values := _row(one.table, place)) is not None:
            error = distance(rows.expected[[row], one.channels], values, rows.scale[[row]])[0]
            if error > rows.allowances[row] * (values.shape[1] / width) ** 0.5:
                wrong.add(one.rank)
    return wrong.pop() if len(wrong) == 1 and len({one.rank for one in held}) > 1 else None


def _apart(layer: int | None, tensor: str, trusted: Held, doubted: Held) -> Compared | None:
    """None if they agree. Replicas are mostly equal to the bit, but two devices may round a sum differently."""
    if np.array_equal(trusted.table.values, doubted.table.values, equal_nan=True):
        return None
    rows = pair(layer, tensor, trusted.table, doubted.table)
    if rows is None:
        return None
    rows = rows.allowing(np.full(len(rows.errors), max(ROUNDINGS * roundoff(rows.format), FLOOR)))
    return rows if rows.failing.any() else None


def _settle(
    layer: int | None, tensor: str, copies: Sequence[Held], truth: Table | None, place: tuple[int, int]
) -> Dispute | None:
    """Decided in the row where the replicas first part, since later rows may only show what followed."""
    rows = {one.rank: row for one in copies if (row := _row(one.table, place)) is not None}
    usable = truth is not None and truth.values.shape[1] == copies[0].width
    true_row = _row(truth, place) if truth and usable else None
    allowance = max(ROUNDINGS * roundoff(copies[0].table.format), FLOOR)
    camps = _camps(rows, allowance)
    decided = 2 * len(camps[0]) > len(rows)
    if true_row is not None and np.isfinite(true_row).all():
        true_row = true_row[:, copies[0].channels]
        camps.sort(key=lambda camp: _gap(true_row, rows[camp[0]]))
        nearest = _gap(true_row, rows[camps[0][0]])
        # The trusted camp must be clearly the better one: after a sum that was left out, all are wrong.
        decided = all(nearest < _gap(true_row, rows[camp[0]]) / 2 for camp in camps[1:])
    by_rank = {one.rank: one for one in copies}
    trusted = by_rank[camps[0][0]]
    others = [rank for camp in camps[1:] for rank in camp]
    for rank in others or by_rank:
        if found := _apart(layer, tensor, trusted, by_rank[rank]):
            return Dispute(found, by_rank[rank], trusted, tuple(sorted(others)) if decided else ())
    return None


def _camps(rows: Mapping[int, np.ndarray], allowance: float) -> list[list[int]]:
    """The ranks in groups that agree, the largest first."""
    camps: list[list[int]] = []
    for rank, row in rows.items():
        alike = (camp for camp in camps if _gap(rows[camp[0]], row) <= allowance)
        if camp := next(alike, None):
            camp.append(rank)
        else:
            camps.append([rank])
    return sorted(camps, key=len, reverse=True)


def _gap(expected: np.ndarray, actual: np.ndarray) -> float:
    if np.array_equal(expected, actual, equal_nan=True):
        return 0.0
    gap = float(distance(expected, actual, scales(norms(expected)))[0])
    return np.inf if np.isnan(gap) else gap


def _row(table: Table, place: tuple[int, int]) -> np.ndarray | None:
    """[1, channel] at a step and position."""
    found = align(np.array(place[:1]), np.array(place[1:]), table.steps, table.positions)
    return table.values[found] if found[0] >= 0 else None
