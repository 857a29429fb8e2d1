"""Enters what the rules find in one request into the evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bisect_cli.judge.evidence import Evidence, RowErrors
from bisect_cli.judge.faults import Fault, FaultContext, Faults, finding
from bisect_cli.judge.results import Blame, Method
from bisect_cli.judge.rows import Compared
from bisect_hooks.core.names import BY_POSITION, IN_LAYER, matches
from bisect_hooks.core.spec import Spec


@dataclass
class EvidenceLog:
    evidence: Evidence
    request: int
    spec: Spec | None
    ignore: Sequence[str]
    order: list[str] = field(default_factory=list)  # the tensors of the layer at hand, as executed
    before_layers: bool = False  # those are outside the layers, and come first

    def ignores(self, rows: Compared) -> bool:
        return matches(self.ignore, rows.layer, rows.tensor)

    def compared(self, rows: Compared) -> None:
        """B's `rows` were held to an allowance. A cache that held exactly has no rows, and counts too."""
        steps = set(rows.steps[~np.isnan(rows.errors)].tolist())
        if steps or rows.tensor in BY_POSITION:
            tensors = self.evidence.compared.setdefault(self.request, {})
            tensors.setdefault((rows.layer, rows.tensor), set()).update(steps)

    def keep_errors(self, rows: Compared) -> None:
        self.evidence.row_errors.setdefault(self.request, []).append(RowErrors.of(rows, self._head_dim))

    def add(
        self,
        faults: Faults,
        rows: Compared,
        side: Blame | None,
        method: Method,
        context: FaultContext | None = None,
        **known: object,
    ) -> None:
        """`known` are further fields of the finding."""
        before = self.order[: self.order.index(rows.tensor)] if rows.tensor in self.order else []
        last_known = max((IN_LAYER.index(name) for name in before if name in IN_LAYER), default=-1)
        found = finding(rows, self.request, method, side, self._head_dim).model_copy(update=known)
        rank = last_known + len(before) / (len(self.order) + 1)
        if rows.layer is None:
            rank += 0 if self.before_layers else 2  # see `Fault._place`
        faults.add(Fault(found, context and context.about(rows), rank))

    @property
    def _head_dim(self) -> int | None:
        return self.spec.head_dim if self.spec else None
