"""Error over allowance, layers against positions, small enough for a report."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from bisect_cli.judge.evidence import Evidence, RowErrors
from bisect_cli.report.model import ErrorMap, LayerMap
from bisect_hooks.core.names import CACHES

COLUMNS = 48  # at most, for the prompt, and again for decode


def error_map(evidence: Evidence, request: int, prompt_length: int) -> ErrorMap | None:
    tensors = evidence.row_errors.get(request)
    if not tensors:
        return None
    seen = np.unique(np.concatenate([tensor.positions[~np.isnan(tensor.ratios)] for tensor in tensors]))
    parts = seen[seen < prompt_length], seen[seen >= prompt_length]
    columns = np.concatenate([part[:: max(math.ceil(len(part) / COLUMNS), 1)] for part in parts])
    if not len(columns):
        return None
    layers = []
    for layer in sorted(
        {tensor.layer for tensor in tensors}, key=lambda layer: np.inf if layer is None else layer
    ):
        own = [tensor for tensor in tensors if tensor.layer == layer]
        caches = [tensor for tensor in own if tensor.tensor in CACHES]
        ratios = _by_column(own, columns, np.nan)
        worst = {t.tensor: t.summary for t in sorted(own, key=_peak) if t.summary}
        layers.append(
            LayerMap(
                layer=layer,
                worst=max((ratio for ratio in ratios if ratio is not None), default=None),
                ratios=ratios,
                cache=_by_column(caches, columns, 0.0) if caches else [],  # an entry with no row held exactly
                drift=evidence.drift.get((request, layer)),
                tensors=[worst[name] for name in dict.fromkeys(t.tensor for t in own) if name in worst],
            )
        )
    return ErrorMap(request=request, prompt_length=prompt_length, positions=columns.tolist(), layers=layers)


def _peak(tensor: RowErrors) -> float:
    return float(np.nan_to_num(tensor.ratios).max(initial=0))


def _by_column(tensors: Sequence[RowErrors], columns: np.ndarray, empty: float) -> list[float | None]:
    cells = np.full(len(columns), empty)
    for tensor in tensors:
        np.fmax.at(
            cells, np.maximum(np.searchsorted(columns, tensor.positions, side="right") - 1, 0), tensor.ratios
        )
    return [None if np.isnan(cell) else float(f"{cell:.3g}") for cell in cells]
