"""A side that ran as several ranks: replicas that disagree are a fault, and a finding names the rank that is wrong."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bisect_cli.judge.evidence_log import EvidenceLog
from bisect_cli.judge.faults import Fault, FaultContext, WeightContext
from bisect_cli.judge.recorded import Recorded
from bisect_cli.judge.replicas import Dispute, Held, dispute, wrong_rank
from bisect_cli.judge.results import Cause, Letter
from bisect_cli.judge.rows import Compared, Table, align
from bisect_cli.judge.weights import SAME_SKETCH, sketch_distance
from bisect_hooks.core.distance import distance
from bisect_hooks.core.formats import FLOATS, coarsest, widen
from bisect_hooks.core.names import CACHES, in_order, label
from bisect_hooks.core.sketch import sketch_weight
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Rows


class Replicas:
    """One request of one side. The rest of the judge sees only the lowest rank's copy of a tensor."""

    def __init__(self, letter: Letter, side: Recorded, other: Recorded, log: EvidenceLog) -> None:
        self._letter, self._side, self._other, self._log = letter, side, other, log
        # From this position on each rank works on inputs of its own, so that no one replay fits them all.
        self._parted_at = np.inf

    def review(
        self,
        layer: int | None,
        present: Sequence[str],
        contexts: Mapping[str, FaultContext],
        explained: Collection[str],
    ) -> dict[str, FaultContext]:
        """Enters any dispute, and returns `contexts` with the rows excused that it accounts for."""
        reviewed = {}
        for tensor in in_order([*present, *contexts]):
            context = contexts.get(tensor)
            # Of a cache, each rank records only the entries that changed, and all of those are judged.
            if tensor not in CACHES:
                self._check(layer, tensor, context, tensor in explained)
            if context:
                reviewed[tensor] = context.about(self._before_parting(context.compared))
        return reviewed

    def _check(self, layer: int | None, tensor: str, context: FaultContext | None, explained: bool) -> None:
        judged = context and context.compared
        truth = (
            Table(judged.steps, judged.positions, judged.expected)
            if judged
            else self._other.table(layer, tensor)
        )
        found = dispute(layer, tensor, holdings(self._side, layer, tensor), truth)
        if found is None or self._log.ignores(found.rows):
            return
        rows = self._before_parting(found.rows)
        if not rows.failing.any():
            return
        if not explained:
            self._log.keep_errors(rows)
            self._log.add(
                self._log.evidence.faults,
                rows,
                self._letter,
                "exact",
                context
                and context.about(self._before_parting(_in_place_of(context.compared, found.doubted))),
                rank=found.wrong[0] if len(found.wrong) == 1 else None,
                causes=[_cause(found)],
            )
        self._parted_at = rows.positions[rows.failing].min()

    def _before_parting(self, rows: Compared) -> Compared:
        return rows.excusing(rows.positions >= self._parted_at)


def holdings(side: Recorded, layer: int | None, tensor: str) -> list[Held]:
    groups: dict[tuple[int, int, int, int], list[Rows]] = {}
    for step in side.trace.steps(side.line.request, side.line.sequence, layer, tensor):
        if step >= side.steps:
            break
        for piece in side.trace.pieces(side.site(step, layer, tensor)):
            if shard := piece.shard:
                key = shard.rank, shard.start, shard.width, piece.values.shape[1]
                groups.setdefault(key, []).append(piece)
    return [Held(*key[:3], _table(groups[key])) for key in sorted(groups)]


def is_dispute(fault: Fault) -> bool:
    return any(cause.kind == "replicas" for cause in fault.finding.causes)


def rank_at_fault(fault: Fault, side: Recorded) -> int | None:
    found, context = fault.finding, fault.context
    if is_dispute(fault):
        return found.rank
    if isinstance(context, WeightContext):
        return _holder_of_wrong_weight(context, side.trace)
    if context is None or not context.compared.failing.any():
        return None
    return wrong_rank(context.compared, holdings(side, found.layer, found.tensor))


def _holder_of_wrong_weight(context: WeightContext, trace: Trace) -> int | None:
    reference, wrong = context.reference.get(context.name), []
    for rank, manifest in enumerate(trace.manifests if len(trace.manifests) > 1 else ()):
        own = manifest.weights.get(label(context.layer, context.name))
        if not (own and reference and own.shape == reference.values.shape and own.format in FLOATS):
            return None
        values = reference.values
        if own.slab:
            if not 0 <= own.slab.axis < values.ndim or not own.slab.of(values).size:
                return None
            values, own = own.slab.of(values), replace(own, sketch=own.slab_sketch)
        if not sketch_distance(sketch_weight(values, own.format), own) <= SAME_SKETCH:
            wrong.append(rank)
    return wrong[0] if len(wrong) == 1 else None


def _table(pieces: Sequence[Rows]) -> Table:
    return Table(
        np.repeat([rows.site.step for rows in pieces], [len(rows.positions) for rows in pieces]),
        np.concatenate([rows.positions for rows in pieces]),
        np.concatenate([widen(rows.values) for rows in pieces]),
        coarsest(rows.format for rows in pieces),
    )


def _in_place_of(rows: Compared, replica: Held) -> Compared:
    """`rows` with this replica as the side's tensor, so that causes are tested on it."""
    if replica.width != rows.actual.shape[1]:
        return rows
    found = align(rows.steps, rows.positions, replica.table.steps, replica.table.positions, exact=True)
    actual = rows.actual.copy()
    actual[found >= 0, replica.channels] = replica.table.values[found[found >= 0]]
    errors = np.where(np.isnan(rows.errors), np.nan, distance(rows.expected, actual, rows.scale))
    return replace(rows, actual=actual, errors=errors)


def _cause(found: Dispute) -> Cause:
    if found.wrong:
        who = f"rank{'s' * (len(found.wrong) > 1)} {', '.join(map(str, found.wrong))}"
        fact = f"on {who} it departs from rank {found.trusted.rank}'s"
        advice = f"Compare the device, libraries, settings and model files of {who} with the others'."
    else:
        fact = f"ranks {found.trusted.rank} and {found.doubted.rank} differ, and neither is clearly right"
        advice = "Check that the sum or gather that makes this tensor runs, and over all ranks."
    evidence = (
        f"Every rank should hold the same {found.rows.tensor}, but {fact}. "
        "What follows it, from this position on, was not judged."
    )
    return Cause(kind="replicas", evidence=evidence, advice=advice)
