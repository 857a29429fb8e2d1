"""One request's tensors, A's beside B's: what decides when nothing can replay, and the safety net when it can."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from bisect_cli.judge.drift import WHOLE_MODEL, Jumps, PlainRule, Reach
from bisect_cli.judge.faults import Scene
from bisect_cli.judge.rows import Compared, align, median, pair
from bisect_cli.pipeline.ledger import Ledger
from bisect_cli.pipeline.recorded import Recorded
from bisect_hooks.core.formats import coarsest


class SideBySide:
    def __init__(self, a: Recorded, b: Recorded, ledger: Ledger) -> None:
        self._a, self._b, self._ledger = a, b, ledger
        self.reach = Reach()
        self._jumps = Jumps(
            coarsest(f for s in (a, b) for f in (s.description.dtype, s.description.narrowest))
        )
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
        ledger = self._ledger
        for rows in self._paired(layer, tensors):
            rows = plain.apply(rows) if plain else self._before_flip(self._jumps.apply(rows, known))
            if not plain and rows.tensor == "logits" and (ledger.request, 0) not in ledger.evidence.drift:
                rows = rows.allowing(np.maximum(rows.allowances, WHOLE_MODEL))
            ledger.compared(rows)
            if ledger.ignores(rows):
                continue
            ledger.trail(rows)
            if rows.failing.any() and rows.tensor not in explained:
                scene = Scene(rows, len(self._b.line.prompt), ledger.spec)
                ledger.add(ledger.evidence.faults, rows, None, "fixed" if plain else "drift", scene)

    def guard(self, layer: int | None, last: str, known: float, replayed: Compared | None) -> None:
        """Under replay: the drift of `last` must be within reach, and must not jump in a row that was not replayed."""
        ledger = self._ledger
        self.reach.add(known)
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
            rows = self._before_flip(self.reach.apply(rows))
            rows = rows.allowing(np.minimum(rows.allowances, self._before_flip(jumps).allowances))
            ledger.compared(rows)
            if rows.failing.any() and not ledger.ignores(rows):
                ledger.add(ledger.evidence.beyond_reach, rows, None, "drift")

    def _paired(self, layer: int | None, tensors: Collection[str]) -> Iterator[Compared]:
        ledger = self._ledger
        for tensor in [name for name in ledger.order if name in tensors]:
            a, b = self._a.table(layer, tensor), self._b.table(layer, tensor)
            rows = pair(layer, tensor, a, b) if a and b else None
            if rows is None or np.isnan(rows.errors).all():
                continue
            if tensor in ("out", "logits"):
                ledger.evidence.drift[ledger.request, layer] = median(rows.errors)
            yield rows
            if tensor == "router":  # only now: a router must not excuse itself
                self._note_flips(rows)

    def _note_flips(self, router: Compared) -> None:
        top_k = self._ledger.spec.top_k if self._ledger.spec else 0
        if 0 < top_k < router.actual.shape[1]:
            a, b = (np.sort(np.argsort(-x, axis=1)[:, :top_k]) for x in (router.expected, router.actual))
            flipped = router.positions[(a != b).any(axis=1)]
            self._ledger.evidence.expert_flips += len(flipped)
            self._flipped_at = min([self._flipped_at, *flipped.tolist()])

    def _before_flip(self, rows: Compared) -> Compared:
        """A near-tie that flips an expert parts the sides honestly, and drift says nothing from there on."""
        return rows.excusing(rows.positions >= self._flipped_at)
