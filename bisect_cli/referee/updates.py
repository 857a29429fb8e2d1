"""Judges the weights that either side's adapter changes, by how much of the update they hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bisect_cli.judge.causes import adapter
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.replayed import SideWeights
from bisect_cli.judge.results import Cause, Letter
from bisect_cli.judge.updates import Share, is_of_rank, share_of, stored_format
from bisect_cli.judge.weights import SAME_SKETCH, Distance, compare_weight
from bisect_cli.recording.sources import Source
from bisect_cli.referee.interface import Referee
from bisect_cli.referee.weights import TrueWeights
from bisect_hooks.core.formats import FLOATS, coarsest, integer_format, widen
from bisect_hooks.core.names import label
from bisect_hooks.core.types import CALIBRATED, Update, Weight


def _lies_along(gap: np.ndarray, update: np.ndarray) -> bool:
    """Whether most of the gap is gone once each row of the update has a factor of its own."""
    factors = (gap * update).sum(-1, keepdims=True) / np.maximum((update**2).sum(-1, keepdims=True), 1e-30)
    return bool(np.linalg.norm(gap - factors * update) < 0.5 * np.linalg.norm(gap))


class UpdateReview:
    """Corrects one stage's distances for what is known of the updates, and finds the causes of B's wrong weights."""

    def __init__(
        self,
        a: Source,
        b: Source,
        referee: Referee,
        truth: TrueWeights,
        weights: Mapping[Letter, SideWeights],
    ) -> None:
        self._sources: dict[Letter, Source] = {"a": a, "b": b}
        self._referee, self._truth, self._weights = referee, truth, weights
        self._kinds = {
            k: {
                name: self._sources[k].description.updates[held.name]
                for name, held in side.fingerprints.items()
                if held.name in self._sources[k].description.updates
            }
            for k, side in weights.items()
        }

    def causes(self, evidence: Evidence) -> dict[str, Cause]:
        layer, found = self._truth.layer, {}
        for name in self._weights["b"].distances:
            holder: Letter = "a" if name in self._kinds["a"] else "b"
            if name in self._kinds[holder]:
                self._allow_for_merging(name)
                share, cause = self._judge(name, holder)
                if cause is None and self._could_lack_update_unseen(name, holder, share):
                    evidence.faint_updates.add(label(layer, name))
            else:
                cause = self._left_alone(name)
            if cause is not None:
                found[name] = cause
        return found

    def _could_lack_update_unseen(self, name: str, holder: Letter, share: Share | None) -> bool:
        b = self._weights["b"]
        if self._is_failing(name) and b.fingerprints[name].quantizer != CALIBRATED:
            return False
        if share:
            return share.faint
        is_same = b.distances[name].error <= SAME_SKETCH and name in self._kinds["b"]
        return not is_same and not self._kinds[holder][name].replaces

    def _is_failing(self, name: str) -> bool:
        return self._weights["b"].distances[name].failing

    def _allow_for_merging(self, name: str) -> None:
        """A merge is rounded to the format that it is saved in, whatever format it is run in."""
        due = self._truth.values.get(name)
        for side in self._weights.values():
            own, found = side.actual.get(name), side.distances.get(name)
            if not (due and own and found and found.failing and own.format in FLOATS):
                continue
            formats = [stored_format(own), stored_format(due)]
            side.distances[name] = self._compare(name, due, replace(own, format=coarsest(formats)))
            if not side.distances[name].failing:
                side.used[name] = own

    def _judge(self, name: str, holder: Letter) -> tuple[Share | None, Cause | None]:
        kind, b = self._kinds[holder][name], self._weights["b"]
        due, own = self._truth.values.get(name), b.actual.get(name)
        if holder == "a" and (cause := self._dropped_rows(name, kind)):
            return None, cause
        update = self._update(name, holder, kind)
        if due is None or own is None or update is None:
            return None, None
        if not own.values.shape == due.values.shape == update.shape:
            return None, None
        if not update.any():
            return Share(1.0, 0.0, 0.0, False), None
        if holder == "a" and not self._stands_for_a(name, update):
            return None, None
        if name in b.refolded:  # scales were folded into the weight, and so into its update
            scales = np.divide(
                widen(b.due[name].values),
                widen(due.values),
                where=widen(due.values) != 0,
                out=np.ones_like(update),
            )
            due, update = b.due[name], update * scales
        # The share is measured in the weight that has the update merged, against the one that has it apart.
        apart, whole = (due, own) if holder == "a" else (own, due)
        format = next(filter(integer_format, (own.format, due.format)), None) or stored_format(whole)
        is_merged = integer_format(format) or not (holder == "a" and name in self._kinds["b"])
        share = share_of(update, apart.values, whole.values, format if is_merged else "float32")
        if share is None or not share.wrong:
            return share, None
        guess = replace(apart, values=widen(apart.values) + np.float32(share.factor - 1) * update)
        rest = self._compare(name, guess, replace(whole, format=coarsest([own.format, format])))
        is_moved = own.quantizer == CALIBRATED  # on purpose, and further than rounding would take it
        if (
            rest.failing
            and not is_moved
            and not (share.parts and _lies_along(widen(whole.values) - widen(apart.values), update))
        ):
            return None, None  # more is wrong than the update, and the other causes may tell what
        if not self._is_failing(name):
            b.distances[name] = Distance(abs(share.factor - share.kept), allowance=share.margin)
        if holder == "b":
            return share, adapter.of_share_in_a(name, share, kind)
        return share, adapter.of_share(name, share, kind, integer_format(format) is not None)

    def _update(self, name: str, holder: Letter, kind: Update) -> np.ndarray | None:
        layer, due = self._truth.layer, self._truth.values.get(name)
        if due is None:
            return None
        if not kind.replaces:
            found = self._sources[holder].updates(layer, list(self._kinds[holder])).get(name)
            return None if found is None else found.values[: len(due.values)]
        before = self._referee.unadapted(layer, [name]).get(name) if holder == "a" else None
        if before is None or before.values.shape[1:] != due.values.shape[1:]:
            return None
        update, rows = np.zeros(due.values.shape, np.float32), min(len(before.values), len(due.values))
        update[:rows] = widen(due.values[:rows]) - widen(before.values[:rows])
        return update

    def _stands_for_a(self, name: str, update: np.ndarray) -> bool:
        """A referee that the user names may lack A's adapter, and then says nothing of its update."""
        due, own = self._truth.values[name], self._weights["a"].actual.get(name)
        if own is None or own.values.shape != update.shape:
            return False
        if own.values is due.values:
            return True
        share = share_of(
            update, due.values, own.values, own.format if integer_format(own.format) else "float32"
        )
        return share is not None and not share.wrong

    def _dropped_rows(self, name: str, kind: Update) -> Cause | None:
        a, b = self._weights["a"], self._weights["b"]
        if not kind.added_rows:
            return None
        count = a.fingerprints[name].shape[0]
        first = count - kind.added_rows
        if (held := b.fingerprints[name].shape[0]) < count:
            b.distances[name] = Distance(np.inf)
            return adapter.dropped_rows(name, range(max(first, held), count), absent=True)
        due, own = self._truth.values.get(name), b.actual.get(name)
        if due is None or own is None or not self._is_failing(name):
            return None
        old_due = replace(due, values=due.values[:first])
        old_own = replace(own, values=own.values[:first], format=stored_format(own))
        if self._compare(name, old_due, old_own).failing:
            return None  # the base model's rows are wrong too
        return adapter.dropped_rows(name, range(first, count), absent=False)

    def _left_alone(self, name: str) -> Cause | None:
        """B has an adapter and A none, so A may be the merge of one that reaches further."""
        a, b = (source.description.updates for source in self._sources.values())
        due, own = self._truth.values.get(name), self._weights["b"].actual.get(name)
        rank = max((kind.rank for kind in b.values()), default=0)
        if a or not rank or not self._is_failing(name):
            return None
        if not due or not own or own.values.shape != due.values.shape:
            return None
        gap = widen(due.values) - widen(own.values)
        return adapter.not_adapted(name, rank) if is_of_rank(gap, rank) else None

    def _compare(self, name: str, due: Weight, own: Weight) -> Distance:
        spec = self._referee.spec
        return compare_weight(self._truth.layer, name, due, own, spec.norm_offset if spec else 0.0)
