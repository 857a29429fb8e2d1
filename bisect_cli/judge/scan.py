"""Reads the sketches of a long prompt. They show only accumulated error, so they point, and never convict."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bisect_hooks.core.distance import FLOOR, distance, norms, scales
from bisect_hooks.core.types import Rows

# A row's drift over both its own in the layers before and the layer's usual one. Healthy bfloat16 reaches 7.
JUMP = 10.0
MOST = 32


def drift_by_layer(sketches: Sequence[tuple[Rows, Rows]], length: int) -> np.ndarray:
    """[layer, position], zero where a side has no sketch."""
    drift = np.zeros((len(sketches), length))
    for layer, (a, b) in enumerate(sketches):
        positions, in_a, in_b = np.intersect1d(a.positions, b.positions, return_indices=True)
        if a.values.shape[1] == b.values.shape[1]:
            errors = distance(a.values[in_a], b.values[in_b], scales(norms(a.values[in_a])))
            in_prompt = positions < length
            drift[layer, positions[in_prompt]] = np.nan_to_num(errors, posinf=1e6)[in_prompt]
    return drift


def outliers(drift: np.ndarray) -> list[int]:
    """Positions at which some layer's drift jumps, the largest jumps and the earliest."""
    before = np.concatenate([np.zeros_like(drift[:1]), np.maximum.accumulate(drift)[:-1]])
    usual = np.median(drift, axis=1, keepdims=True)
    jumps = (drift / np.maximum(np.maximum(before, usual), FLOOR / JUMP)).max(axis=0)
    over = np.flatnonzero(jumps > JUMP)
    return sorted({*over[: MOST // 2].tolist(), *over[np.argsort(-jumps[over])[: MOST // 2]].tolist()})


def onset(drift: np.ndarray) -> int:
    """The index at which one layer's drift [position] steps up most clearly."""
    logs = np.log(drift + 1e-9)
    return int(np.argmin(np.cumsum(logs - logs.mean()))) + 1
