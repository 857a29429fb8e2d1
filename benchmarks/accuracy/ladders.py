"""The smallest fault that is placed. Sizes fall in steps of 1, 2, 5, and count until the first that is missed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.accuracy import tables
from benchmarks.accuracy.trial import Result, Trial, Truth

_SIZES = [digit * 10.0**-power for power in range(8) for digit in (5, 2, 1)]


def sizes(largest: float, count: int) -> list[float]:
    return [size for size in _SIZES if size < 1.01 * largest][:count]


def rung(trial: Trial) -> Trial:
    """A ladder is meant to end in misses."""

    def truth() -> Truth:
        assert callable(trial.truth)
        return replace(trial.truth(), counts=False)

    return replace(trial, truth=truth, baselines=False)


def table(results: Sequence[Result]) -> str:
    kinds = list(tables.grouped(results, lambda result: result.kind))
    rows = [
        [format, *(_smallest([r for r in own if r.kind == kind]) for kind in kinds)]
        for format, own in tables.grouped(results, lambda result: result.format).items()
    ]
    return tables.table(["format", *kinds], rows)


def _smallest(ladder: Sequence[Result]) -> str:
    caught = next((index for index, result in enumerate(ladder) if not result.right), len(ladder))
    if not caught:
        return f"over {100 * (ladder[0].size or 0):.3g}%" if ladder else "none tried"
    return f"{100 * (ladder[caught - 1].size or 0):.3g}%" + " or less" * (caught == len(ladder))
