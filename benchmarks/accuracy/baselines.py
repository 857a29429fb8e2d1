"""The rules that people use today, on the very traces that the tool judged. Each blames the first tensor it fails.

A rule measures each row, and fails those over a limit. Every variant of a rule is tried at every limit, so that
`rivals.py` can give it its best setting afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.recorded import Recorded
from bisect_cli.judge.rows import Compared, pair
from bisect_cli.recording.requests import work_of
from bisect_hooks.core.names import in_order
from bisect_hooks.core.trace import Trace

LIMITS = [float(f"{digit}e{power}") for power in range(-14, 1) for digit in (1, 2, 5)]
ALLCLOSE = {f"rtol {rtol:g}, atol": rtol for rtol in (0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)}
COSINE = "1 - cosine over"
FACTORS = (1, 1.1, 1.25, 1.5, 2, 3, 5, 10)
RATIO_OF_TENSORS = {f"tensor over {factor:g} x twin +": factor for factor in FACTORS}
RATIO_OF_ROWS = {f"worst row over {factor:g} x twin +": factor for factor in FACTORS}
# The variants of each rule. A variant's name and a limit read as one setting.
RULES = {"allclose": [*ALLCLOSE], "cosine": [COSINE], "ratio": [*RATIO_OF_TENSORS, *RATIO_OF_ROWS]}

Blamed = tuple[int | None, str]


def blame(a: Trace, b: Trace, twin: Trace) -> dict[str, dict[float, Blamed]]:
    """By variant, the tensor blamed at each limit that fails one. `twin` is a healthy run in B's format."""
    blamed: dict[str, dict[float, Blamed]] = {variant: {} for own in RULES.values() for variant in own}
    earliest: dict[tuple[str, float], tuple[int, int]] = {}
    for request, rows, twin_rows in _tensors(a, b, twin):
        with np.errstate(all="ignore"):
            measures = _allclose(rows) | _cosine(rows) | _ratio(rows, twin_rows)
        for variant, by_step in measures.items():
            failing = ~(by_step <= np.array(LIMITS)[:, None])  # [limit, step]; NaN fails
            for limit, fails, step in zip(LIMITS, failing.any(1), failing.argmax(1).tolist()):
                if fails and (limit not in blamed[variant] or (request, step) < earliest[variant, limit]):
                    earliest[variant, limit] = request, step
                    blamed[variant][limit] = rows.layer, rows.tensor
    return blamed


def _tensors(*traces: Trace) -> Iterator[tuple[int, Compared, Compared | None]]:
    for line in work_of(traces[0], None).lines:
        sides = [Recorded(trace, line, traces[0].request(line.request).steps) for trace in traces]
        inside = [(layer, name) for layer in traces[1].layers() for name in in_order(sides[1].tensors(layer))]
        for site in [(None, "embed"), *inside, (None, "final_norm"), (None, "logits")]:
            a, b, twin = (side.table(*site) for side in sides)
            if a and b and (rows := pair(*site, a, b)):
                yield line.number, rows, twin and pair(*site, a, twin)


def _allclose(rows: Compared) -> dict[str, np.ndarray]:
    """The least `atol` that passes."""
    gaps, sizes = np.abs(rows.actual - rows.expected), np.abs(rows.expected)
    return {name: _worst(rows, (gaps - rtol * sizes).max(1)) for name, rtol in ALLCLOSE.items()}


def _cosine(rows: Compared) -> dict[str, np.ndarray]:
    actual, expected = rows.actual.astype(np.float64), rows.expected.astype(np.float64)
    cosines = (actual * expected).sum(1) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
    return {COSINE: _worst(rows, np.where((actual == expected).all(1), 0, 1 - cosines))}


def _ratio(rows: Compared, twin: Compared | None) -> dict[str, np.ndarray]:
    """B's error beyond a multiple of the twin's. The limit spares what the twin computes exactly."""
    if twin is None or twin.steps.max() != rows.steps.max():
        return {}
    own, healthy = (np.sqrt(np.bincount(c.steps, np.square(c.errors))) for c in (rows, twin))
    measures = {name: own - factor * healthy for name, factor in RATIO_OF_TENSORS.items()}
    own, healthy = _worst(rows, rows.errors), twin.errors.max()
    return measures | {name: own - factor * healthy for name, factor in RATIO_OF_ROWS.items()}


def _worst(rows: Compared, measure: np.ndarray) -> np.ndarray:
    """[row] to [step]."""
    worst = np.zeros(rows.steps.max() + 1)
    np.maximum.at(worst, rows.steps, measure)
    return worst
