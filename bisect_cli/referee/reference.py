"""The reference as a referee: stock transformers replays each side in a worker, and this reads what it measured."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bisect_cli.errors import refused
from bisect_cli.judge.faults import FaultContext
from bisect_cli.judge.recorded import Line, Pair, Recorded, stage_of
from bisect_cli.judge.replayed import Replayed, Replayer, SideWeights
from bisect_cli.judge.results import Letter
from bisect_cli.judge.rows import Compared, align
from bisect_cli.judge.towers import Measurement
from bisect_cli.judge.weights import SAME_SKETCH, compare_fingerprints
from bisect_cli.recording.adapted import with_updates
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.sources import Source
from bisect_cli.referee.adapted import adapted, adapted_names
from bisect_cli.referee.dequantised import dequantised
from bisect_cli.referee.interface import Fingerprints, Referee
from bisect_cli.referee.weights import TrueWeights
from bisect_hooks.core.distance import distance
from bisect_hooks.core.engine import Replaying
from bisect_hooks.core.history import History
from bisect_hooks.core.measured import Measured, ReplayFacts, errors_site, from_rows
from bisect_hooks.core.names import BY_POSITION, label
from bisect_hooks.core.recording import Job
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.towers import tower_site
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import CALIBRATED, Operation, Site, Weight
from bisect_hooks.core.wire import from_json


class ReferenceReferee(Referee):
    name = "transformers in float32"
    own_weights = True
    optional = True

    def __init__(self, reference: Source, side: Source | None = None) -> None:
        """`side` runs the reference's checkpoint, and any adapter of its is part of the standard."""
        super().__init__(reference.description.spec, reference)
        self._reference, self._side = reference, side
        self._adapted: dict[int | None, set[str]] = {}
        self._replays: dict[Letter, Trace] = {}
        self._replayed: dict[Letter, Trace] = {}  # the traces that those are of

    def prepare(self, passes: Passes, traces: Traces) -> None:
        for trace in (traces.a, traces.b):
            if trace.manifest.watch.positions is not None and "out" not in trace.manifest.watch.whole:
                raise refused("a side lacks most rows of its layers' outputs; use --rows all")

        self._adapted = adapted_names(traces)
        own, sized = self._side and self._side.description, self.spec
        if own and own.updates and own.spec and sized and own.spec.vocab != sized.vocab:
            raise refused("the adapter changes the size of the vocabulary")

        def replay(side: Letter, stepwise: bool | None) -> Trace:
            passes.progress(f"Replaying {side.upper()}", None)
            trace = traces.of(side)
            with (
                dequantised(passes.source(side), trace) as weights,
                adapted(passes.source(side), self._adapted, self) as updated,
            ):
                how = Replaying(stepwise, weights, updated)
                return self._reference.record(
                    Job(passes.work.following(trace), swap=str(trace.path), replay=how)
                )

        if self._replayed.get("a") is not traces.a:
            self._replays["a"] = replay("a", None)
        a = self._replays["a"]
        b = replay("b", True if _facts(a).stepwise else None)
        uses_cache = bool(a.layers()) and not passes.alone and passes.a.settings.get("cache") != "none"
        if _facts(a).failed and not _facts(a).stepwise and uses_cache:
            # Some models honestly decode in another way than they prefill.
            in_steps = replay("a", True)
            if not _facts(in_steps).failed:
                a, b = in_steps, replay("b", True)
        elif _facts(b).stepwise and not _facts(b).failed and not uses_cache:
            # The reference's cache is the one that B uses, and may be what is wrong.
            at_once = replay("b", False)
            b = at_once if _facts(at_once).failed else b
        self._replays, self._replayed = {"a": a, "b": b}, {"a": traces.a, "b": traces.b}

    def replayers(self, sides: Pair) -> dict[Letter, Replayer]:
        both: dict[Letter, Recorded] = {"b": sides.b, "a": sides.a}
        return {k: _Reader(side, self._replays[k]) for k, side in both.items() if self._replays[k].layers()}

    def tower_measurements(self, side: Letter, line: Line) -> list[Measurement]:
        replay, place, found = self._replays[side], (line.request, line.sequence), []
        facts = _facts(replay)
        causes = {e.tensor: e.causes for e in facts.explanations if (e.request, e.sequence) == place}
        for point in (point for point in facts.tower_points if (point.request, point.sequence) == place):
            site = tower_site(*place, point.name)
            rows, failing = replay.pieces(errors_site(site))[0], replay.pieces(site)
            compared = _as_compared(None, point.name, from_rows(failing)) if failing else None
            errors, allowances = rows.values.T
            found.append(
                Measurement(point, rows.positions, errors, allowances, compared, causes.get(point.name, ()))
            )
        return found

    def true_weights(self, layer: int | None, stage: str, prints: Fingerprints, replays: bool) -> TrueWeights:
        """Values are fetched only where a side's fingerprint is not that of the checkpoint's weight, rounded."""
        if not replays:
            return super().true_weights(layer, stage, prints, replays)
        same: dict[Letter, set[str]] = {"a": set(), "b": set()}
        differing: set[str] = set()
        for side, own in prints.items():
            for name, held in own.items():
                if due := self._replays[side].manifest.weights.get(label(layer, name)):
                    if compare_fingerprints(due, held).error <= SAME_SKETCH:
                        same[side].add(name)
                    else:
                        differing.add(name)
        for name in self._adapted.get(layer, set()) & {*prints["a"], *prints["b"]}:
            differing.add(name)
            same = {side: names - {name} for side, names in same.items()}
        for side, own in prints.items():
            if any(held.quantizer == CALIBRATED for held in own.values()):
                differing |= same[side]  # a weight that a fold has passed over is wrong for being the same
                same[side] = set()
        return TrueWeights(layer, self.weights(layer, sorted(differing)), {}, list(prints.values()), same)

    def weights(self, layer: int | None, names: Sequence[str]) -> Mapping[str, Weight]:
        weights = self.unadapted(layer, names)
        if self._side is None:
            return weights
        return with_updates(weights, self._side.updates(layer, names), self._side.description)

    def unadapted(self, layer: int | None, names: Sequence[str]) -> Mapping[str, Weight]:
        return self._reference.weights(layer, names)

    def operations(self, layer: int | None) -> Sequence[Operation]:
        return [each for each in self._reference.description.operations if each.layer == layer]

    def module_of(self, layer: int | None, tensor: str) -> str | None:
        described = [replay.manifest.description for replay in self._replays.values()]
        origins = (each.origins.get(label(layer, tensor.partition(":call")[0])) for each in described)
        return next((origin.module for origin in origins if origin), None)

    def owner_of(self, layer: int | None, weight: str, path: str) -> str | None:
        return path.partition(".*")[0] if "*" in path else path.rpartition(".")[0] or None

    def is_foreign(self, side: Letter) -> bool:
        return side in self._replays and _facts(self._replays[side]).foreign

    def release(self) -> None:
        for replay in self._replays.values():
            replay.release()


@functools.lru_cache(maxsize=4)
def _facts(replay: Trace) -> ReplayFacts:
    return from_json(ReplayFacts, replay.manifest.settings)


class _Reader:
    def __init__(self, side: Recorded, replay: Trace) -> None:
        self._side, self._replay = side, replay
        self._place = side.line.request, side.line.sequence
        self._input: dict[str, Compared] = {}  # of the next layer, as "in"

    def stage(
        self, layer: int | None, last: str, weights: SideWeights, caches: Sequence[History]
    ) -> Replayed:
        names = self._replay.tensors(*self._place, layer)
        names = [name for name in names if layer is not None or stage_of(name, names) == last]
        compared = {name: rows for name in names if (rows := self._compared(layer, name))}
        origins = self._replay.manifest.description.origins
        found = {
            name: origins.get(label(layer, name.partition(":call")[0])) for name in (*compared, *BY_POSITION)
        }
        known = self._input | compared
        self._input = {"in": compared[last]} if last in compared else {}
        return Replayed(
            {name: self._context(rows, known, caches) for name, rows in compared.items()},
            tensors={name: rows.actual for name, rows in compared.items()},
            modules={name: origin.module for name, origin in found.items() if origin and origin.module},
            conventions=frozenset(_facts(self._replay).conventions) & set(self._side.tensors(layer)),
        )

    def _context(
        self, rows: Compared, layer: Mapping[str, Compared], caches: Sequence[History]
    ) -> FaultContext:
        spec = self._replay.manifest.description.spec
        context = FaultContext(rows, len(self._side.line.prompt), spec if spec and spec.head_dim else None)
        if not rows.failing.any():
            return context
        # For the causes that need only arrays: the layer's other tensors on the same rows.
        tensors = {}
        for name, other in layer.items():
            partners = align(rows.steps, rows.positions, other.steps, other.positions, exact=True)
            if (partners >= 0).all():
                tensors[name] = other.actual[partners]
        place = (*self._place, int(rows.steps[rows.first_failing()]), rows.layer, rows.tensor)
        explanations = _facts(self._replay).explanations
        causes = next(
            (e.causes for e in explanations if (e.request, e.sequence, e.step, e.layer, e.tensor) == place),
            (),
        )
        keys, values = caches[:2] if caches and _has_plain_heads(context.spec, caches) else (None, None)
        return replace(context, tensors=tensors, keys=keys, values=values, reproductions=causes)

    def _compared(self, layer: int | None, tensor: str) -> Compared | None:
        steps = [step for step in self._replay.steps(*self._place, layer, tensor) if step < self._side.steps]
        pieces = [
            piece for step in steps for piece in self._replay.pieces(Site(*self._place, step, layer, tensor))
        ]
        if not pieces:
            return None
        rows = _as_compared(layer, tensor, from_rows(pieces))
        # The sides may have been fed different tokens from some step on.
        return replace(rows, errors=np.where(rows.steps < self._side.steps, rows.errors, np.nan))


def _as_compared(layer: int | None, tensor: str, found: Measured) -> Compared:
    errors = distance(found.expected, found.actual, found.scale)
    arrays = (
        found.steps,
        found.positions,
        found.expected,
        found.actual,
        found.scale,
        errors,
        found.allowances,
    )
    return Compared(layer, tensor, *arrays, found.format)


def _has_plain_heads(spec: Spec | None, caches: Sequence[History]) -> bool:
    return spec is not None and caches[0].width == caches[1].width == spec.kv_heads * spec.head_dim
