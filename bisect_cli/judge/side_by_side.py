"""One request's tensors, A's beside B's: what decides when nothing can replay, and the safety net when it can."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from bisect_cli.judge.drift import WHOLE_MODEL, DriftBound, Jumps, PlainRule
from bisect_cli.judge.evidence_log import EvidenceLog
from bisect_cli.judge.faults import FaultContext
from bisect_cli.judge.recorded import Recorded
from bisect_cli.judge.rows import Compared, align, pair
from bisect_hooks.core.distance import median
from bisect_hooks.core.formats import coarsest


class SideBySide:
    def __init__(self, a: Recorded, b: Recorded, log: EvidenceLog) -> None:
        self._a, self._b, self._log = a, b, log
        self.drift_bound = DriftBound()
        self._jumps = Jumps(coarsest(side.description.coarsest_format for side in (a, b)))
        self._flipped_at = np.inf  # the first position at which the sides chose different experts

    def decide(
        self,
        layer: int | None,
        tensors: Collection[str],
        plain: PlainRule | None,
        known: float,
        explained: Collection[str],
    ) -> None:
        """By the plain rule, or else by a jump in drift. `known` is error that the weights account for."""
        log = self._log
        for rows in self._paired(layer, tensors):
            rows = plain.apply(rows) if plain else self._before_flip(self._jumps.apply(rows, known))
            if not plain and rows.tensor == "logits" and (log.request, 0) not in log.evidence.drift:
                rows = rows.allowing(np.maximum(rows.allowances, WHOLE_MODEL))
            log.compared(rows)
            if log.ignores(rows):
                continue
            log.keep_errors(rows)
            if rows.failing.any() and rows.tensor not in explained:
                context = FaultContext(rows, len(self._b.line.prompt), log.spec)
                log.add(log.evidence.faults, rows, None, "fixed" if plain else "drift", context)

    def guard(
        self, layer: int | None, last: str, known: float, replayed: Compared | None, bounded: bool
    ) -> None:
        """Under replay, the drift of `last` must not jump in a row that was not replayed, nor pass its bound."""
        log = self._log
        self.drift_bound.add(known)
        for rows in self._paired(layer, ("router", last)):
            if rows.tensor != last:
                continue
            jumps = self._jumps.apply(rows, known)
            if replayed is not None:
                judged = ~np.isnan(replayed.errors)
                found = align(
                    rows.steps, rows.positions, replayed.steps[judged], replayed.positions[judged], True
                )
                jumps = jumps.excusing(found >= 0)
            if bounded:
                rows = self._before_flip(self.drift_bound.apply(rows))
            rows = rows.allowing(np.minimum(rows.allowances, self._before_flip(jumps).allowances))
            log.compared(rows)
            if rows.failing.any() and not log.ignores(rows):
                log.add(log.evidence.unexplained_drift, rows, None, "drift")

    def note_choices(self, layer: int | None, tensors: Mapping[str, np.ndarray]) -> None:
        """Among B's `tensors`, those of whole numbers are choices, such as of experts."""
        for tensor, values in tensors.items():
            if (
                values[-1].any()
                and (values[-1] == np.rint(values[-1])).all()
                and (values == np.rint(values)).all()
            ):
                a, b = self._a.table(layer, tensor), self._b.table(layer, tensor)
                if a and b and (rows := pair(layer, tensor, a, b)):
                    self._flipped_at = min([self._flipped_at, *rows.positions[rows.errors > 0].tolist()])

    def _paired(self, layer: int | None, tensors: Collection[str]) -> Iterator[Compared]:
        log = self._log
        for tensor in [name for name in log.order if name in tensors]:
            a, b = self._a.table(layer, tensor), self._b.table(layer, tensor)
            rows = pair(layer, tensor, a, b) if a and b else None
            if rows is None or np.isnan(rows.errors).all():
                continue
            if tensor in ("out", "logits"):
                log.evidence.drift[log.request, layer] = median(rows.errors)
            yield rows
            if tensor == "router":  # only now: a router must not excuse itself
                self._note_flips(rows)

    def _note_flips(self, router: Compared) -> None:
        top_k = self._log.spec.top_k if self._log.spec else 0
        if 0 < top_k < router.actual.shape[1]:
            a, b = (np.sort(np.argsort(-x, axis=1)[:, :top_k]) for x in (router.expected, router.actual))
            flipped = router.positions[(a != b).any(axis=1)]
            self._log.evidence.expert_flips += len(flipped)
            self._flipped_at = min([self._flipped_at, *flipped.tolist()])

    def _before_flip(self, rows: Compared) -> Compared:
        """A near-tie that flips an expert parts the sides honestly, and drift says nothing from there on."""
        return rows.excusing(rows.positions >= self._flipped_at)
