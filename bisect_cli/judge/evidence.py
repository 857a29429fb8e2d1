"""What is kept of an examination, once each layer's arrays are gone."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from bisect_cli.judge.causes import kind_of
from bisect_cli.judge.faults import Faults
from bisect_cli.judge.results import Cost, Headroom, Letter, TensorSummary
from bisect_cli.judge.rows import Compared
from bisect_cli.judge.stray_logit import Stray
from bisect_cli.judge.towers import TowerEvidence

MAX_RATIO = 1e6


@dataclass(frozen=True)
class RowErrors:
    """Error over allowance for each row of one tensor."""

    layer: int | None
    tensor: str
    positions: np.ndarray
    ratios: np.ndarray
    summary: TensorSummary | None

    @classmethod
    def of(cls, compared: Compared, head_dim: int | None) -> RowErrors:
        with np.errstate(all="ignore"):
            ratios = np.minimum(compared.errors / np.maximum(compared.allowances, 1e-30), MAX_RATIO)
        summary = None
        if not np.isnan(ratios).all():
            row = int(np.nanargmax(ratios))
            summary = TensorSummary(
                tensor=compared.tensor,
                step=int(compared.steps[row]),
                error=float(f"{compared.errors[row]:.3g}"),
                threshold=float(f"{compared.allowances[row]:.3g}"),
                detail=compared.detail(row, head_dim),
            )
        return cls(compared.layer, compared.tensor, compared.positions, ratios, summary)


@dataclass(frozen=True)
class AddedError:
    """What a quantised weight adds to its operation's output."""

    positions: np.ndarray  # [row]
    values: np.ndarray  # [row, channel], bfloat16 bits


@dataclass
class Evidence:
    faults: Faults = field(default_factory=lambda: Faults(kind_of))
    # Off from the referee, but no difference between the sides.
    shared: Faults = field(default_factory=Faults)
    # Drift that the local errors cannot account for.
    unexplained_drift: Faults = field(default_factory=Faults)
    row_errors: dict[int, list[RowErrors]] = field(default_factory=dict)  # by request
    drift: dict[tuple[int, int | None], float] = field(default_factory=dict)  # by request and layer
    # By request, then layer and tensor: the steps at which B's was held to an allowance.
    compared: dict[int, dict[tuple[int | None, str], set[int]]] = field(default_factory=dict)
    unpaired: dict[str, set[tuple[int | None, str]]] = field(default_factory=lambda: {"a": set(), "b": set()})
    folded: set[str] = field(default_factory=set)
    # By side, where each layer's whole output was judged: the positions that failed, and by what factor.
    suspects: dict[str, dict[int, float]] = field(default_factory=dict)
    conventions: set[str] = field(default_factory=set)
    cache_formats: set[str] = field(default_factory=set)
    expert_flips: int = 0  # rows in which the sides chose different experts
    # By request, then each side whose logits were replayed: its first single logit that is wrong.
    stray_logits: dict[int, dict[Letter, Stray | None]] = field(default_factory=dict)
    weights: int = 0
    faint_updates: set[str] = field(default_factory=set)  # weights that could lack an adapter's update unseen
    costs: list[Cost] = field(default_factory=list)
    added_errors: dict[str, AddedError] = field(default_factory=dict)  # by label, in the first request
    refolded: set[str] = field(default_factory=set)  # weights into which a quantiser folded scales
    calibrated: int = 0  # weights that were judged by what they compute
    headroom: list[Headroom] = field(default_factory=list)
    towers: TowerEvidence = field(default_factory=TowerEvidence)
