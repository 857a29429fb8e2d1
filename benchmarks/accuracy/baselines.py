"""The rules that people use today, on the very traces that the tool judged. Each blames the first tensor it fails."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.recorded import Recorded
from bisect_cli.judge.rows import Compared, pair
from bisect_cli.recording.requests import work_of
from bisect_hooks.core.names import in_order
from bisect_hooks.core.trace import Trace

TOLERANCE = 1e-3
COSINE = 0.99
RATIO = 2.0
NAMES = {"allclose": "allclose 1e-3", "cosine": f"cosine {COSINE}", "ratio": f"{RATIO:g} x bfloat16"}

Blamed = tuple[int | None, str]


def blame(a: Trace, b: Trace, healthy: Trace) -> dict[str, Blamed | None]:
    """`healthy` is a bfloat16 run on A's tokens."""
    first: dict[str, tuple[tuple[int, int], Blamed]] = {}
    for request, rows, twin in _tensors(a, b, healthy):
        with np.errstate(all="ignore"):
            failing = {"allclose": _not_close(rows), "cosine": _turned(rows), "ratio": _over(rows, twin)}
        for name, steps in failing.items():
            if len(steps) and (name not in first or (request, steps.min()) < first[name][0]):
                first[name] = (request, steps.min()), (rows.layer, rows.tensor)
    return {name: first[name][1] if name in first else None for name in NAMES}


def _tensors(*traces: Trace) -> Iterator[tuple[int, Compared, Compared | None]]:
    for line in work_of(traces[0], None).lines:
        sides = [Recorded(trace, line, traces[0].request(line.request).steps) for trace in traces]
        inside = [(layer, name) for layer in traces[1].layers() for name in in_order(sides[1].tensors(layer))]
        for site in [(None, "embed"), *inside, (None, "final_norm"), (None, "logits")]:
            a, b, healthy = (side.table(*site) for side in sides)
            if a and b and (rows := pair(*site, a, b)):
                yield line.number, rows, healthy and pair(*site, a, healthy)


def _not_close(rows: Compared) -> np.ndarray:
    return rows.steps[~np.isclose(rows.actual, rows.expected, TOLERANCE, TOLERANCE).all(1)]


def _turned(rows: Compared) -> np.ndarray:
    lengths = np.linalg.norm(rows.actual, axis=1) * np.linalg.norm(rows.expected, axis=1)
    return rows.steps[~((rows.actual * rows.expected).sum(1) / lengths >= COSINE)]


def _over(rows: Compared, twin: Compared | None) -> np.ndarray:
    """By the error of a step's whole tensor. The floor spares tensors that bfloat16 holds exactly."""
    if twin is None:
        return rows.steps[:0]
    own, healthy = (
        np.sqrt(np.bincount(c.steps, np.square(c.errors), rows.steps.max() + 1))[: rows.steps.max() + 1]
        for c in (rows, twin)
    )
    return np.flatnonzero(~(own <= RATIO * healthy + 1e-5))
