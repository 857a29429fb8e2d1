"""Error over allowance, layers against positions, small enough for a report."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bisect_cli.pipeline.evidence import Evidence, Trail
from bisect_cli.report.model import ErrorMap, LayerMap
from bisect_hooks.core.names import CACHES

COLUMNS = 48  # at most, for the prompt, and again for decode


def error_map(evidence: Evidence, request: int, prompt_length: int) -> ErrorMap | None:
    trails = evidence.trails.get(request)
    if not trails:
        return None
    seen = np.unique(np.concatenate([trail.positions[~np.isnan(trail.ratios)] for trail in trails]))
    parts = seen[seen < prompt_length], seen[seen >= prompt_length]
    columns = np.concatenate([part[:: -(-len(part) // COLUMNS) or 1] for part in parts])
    if not len(columns):
        return None
    layers = []
    for layer in sorted(
        {trail.layer for trail in trails}, key=lambda layer: np.inf if layer is None else layer
    ):
        own = [trail for trail in trails if trail.layer == layer]
        caches = [trail for trail in own if trail.tensor in CACHES]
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


def _peak(trail: Trail) -> float:
    return float(np.nan_to_num(trail.ratios).max(initial=0))


def _by_column(trails: Sequence[Trail], columns: np.ndarray, empty: float) -> list[float | None]:
    cells = np.full(len(columns), empty)
    for trail in trails:
        np.fmax.at(
            cells, np.maximum(np.searchsorted(columns, trail.positions, side="right") - 1, 0), trail.ratios
        )
    return [None if np.isnan(cell) else float(f"{cell:.3g}") for cell in cells]
