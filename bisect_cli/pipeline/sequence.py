"""Judges one request, a layer at a time: both sides against the referee, their caches, and each other."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bisect_cli.judge import blame
from bisect_cli.judge.cache import check_cache, check_inherited, check_stale
from bisect_cli.judge.drift import PlainRule
from bisect_cli.judge.faults import Scene
from bisect_cli.judge.headroom import headroom
from bisect_cli.judge.rows import Compared
from bisect_cli.pipeline.ledger import Ledger
from bisect_cli.pipeline.ranks import Replicas
from bisect_cli.pipeline.recorded import Recorded
from bisect_cli.pipeline.referees import Referee
from bisect_cli.pipeline.replay import Replayed, Replayer
from bisect_cli.pipeline.side_by_side import SideBySide
from bisect_cli.pipeline.sources import Letter
from bisect_cli.pipeline.weights import SideWeights
from bisect_cli.report.model import Blame, Method
from bisect_hooks.core.history import History
from bisect_hooks.core.names import CACHES, in_order

_OTHER: dict[Letter, Letter] = {"b": "a", "a": "b"}
# A float16 cache or table of activations narrows these, and does not make a float16 model.
_NARROW_ALONE = ("attn", "attn_out", "act", "mlp_out")


class SequenceJudge:
    def __init__(
        self,
        a: Recorded,
        b: Recorded,
        patched: Mapping[Letter, Recorded],
        referee: Referee,
        plain: PlainRule | None,
        ledger: Ledger,
    ) -> None:
        self._sides: dict[Letter, Recorded] = {"b": b, "a": a}
        self._referee, self._plain, self._ledger = referee, plain, ledger
        self._side_by_side = SideBySide(a, b, ledger)
        self._replicas = {
            k: Replicas(k, side, self._sides[_OTHER[k]], ledger)
            for k, side in self._sides.items()
            if side.trace.manifest.ranks > 1
        }
        self._replayers = {
            k: Replayer(side, referee.spec, patched.get(k))
            for k, side in self._sides.items()
            if referee.spec and plain is None and (referee.decoder or k in patched) and len(side.grid.steps)
        }

    def stage(
        self, layer: int | None, last: str, weights: Mapping[Letter, SideWeights], wrong: Collection[str]
    ) -> dict[Letter, Replayed]:
        """A layer, or the tensor `last` outside the layers. `wrong` are the weights in which the sides differ."""
        present, caches, replayed, scenes = {}, {}, {}, {}
        for k, side in self._sides.items():
            present[k] = [name for name in side.tensors(layer) if layer is not None or name == last]
            caches[k] = [] if layer is None else [side.history(layer, cache) for cache in CACHES]
            if k in self._replayers:
                replayed[k] = self._replayers[k].stage(layer, last, weights[k], caches[k])
            own = replayed.get(k, Replayed())
            scenes[k] = {
                **own.scenes,
                **({} if layer is None else self._check_caches(k, layer, caches[k], own)),
            }
        self._ledger.order = in_order(present["b"] + present["a"])

        # A wrong weight already accounts for the tensor that it makes.
        explained = {name.split(".")[0] for name in wrong}
        if "router" in scenes["b"] and explained & {"gate", "up"}:
            explained.add("mlp_out")
        for k, replicas in self._replicas.items():
            scenes[k] = replicas.review(layer, present[k], scenes[k], explained)
        self._blame(scenes, explained)
        if layer is not None and self._plain is None:
            self._check_stale(layer, caches)
            self._check_inherited(layer, caches)

        known = math.hypot(*(side.honest_error for side in weights.values()))
        if "b" in replayed:
            self._side_by_side.guard(
                layer, last, known, scenes["b"][last].compared if last in scenes["b"] else None
            )
        else:
            self._side_by_side.decide(
                layer, set(present["a"]) & set(present["b"]), self._plain, known, explained
            )
        for k in self._sides:
            self._take_stock(k, layer, present[k], scenes[k], replayed.get(k, Replayed()))
        return replayed

    def _check_caches(
        self, side: Letter, layer: int, caches: Sequence[History], replayed: Replayed
    ) -> dict[str, Scene]:
        scenes = {}
        for name, history in zip(CACHES, caches):
            if rows := check_cache(layer, name, history, replayed.made.get(name)):
                self._ledger.evidence.cache_formats.add(rows.format)
                scenes[name] = self._cache_scene(
                    side, self._plain.apply(rows) if self._plain else rows, caches
                )
        return scenes

    def _check_stale(self, layer: int, caches: Mapping[Letter, Sequence[History]]) -> None:
        ledger = self._ledger
        for k, own in caches.items():
            stale = check_stale(layer, own[0], *caches[_OTHER[k]])
            if stale and stale.failing.any() and not ledger.ignores(stale):
                ledger.trail(stale)
                ledger.add(ledger.evidence.faults, stale, k, "exact", self._cache_scene(k, stale, own))

    def _check_inherited(self, layer: int, caches: Mapping[Letter, Sequence[History]]) -> None:
        ledger = self._ledger
        # After a fault the sides' entries differ anyway.
        for k in () if ledger.evidence.faults or ledger.evidence.shared else caches:
            for name, own, other in zip(CACHES, caches[k], caches[_OTHER[k]]):
                rows = check_inherited(layer, name, own, other)
                if rows and rows.failing.any() and not ledger.ignores(rows):
                    ledger.trail(rows)
                    ledger.add(
                        ledger.evidence.faults, rows, k, "drift", self._cache_scene(k, rows, caches[k])
                    )

    def _cache_scene(self, side: Letter, rows: Compared, caches: Sequence[History]) -> Scene:
        loaded, length = self._sides[side].description.spec, len(self._sides[side].line.prompt)
        return Scene(rows, length, self._referee.spec, loaded, keys=caches[0], values=caches[1])

    def _blame(self, scenes: Mapping[Letter, Mapping[str, Scene]], explained: Collection[str]) -> None:
        cache_fails_at = dict.fromkeys(scenes, np.inf)  # a wrong cache accounts for `attn` from that step on
        for tensor in in_order([*scenes["b"], *scenes["a"]]):
            both = {k: scenes[k][tensor].compared for k in scenes if tensor in scenes[k]}
            faulty = {}
            for k, rows in both.items():
                rows = rows.excusing(rows.steps >= cache_fails_at[k]) if tensor == "attn" else rows
                rows = self._own_fault(k, rows, both.get(_OTHER[k]), tensor in explained)
                if rows.failing.any():
                    faulty[k] = rows
                    if tensor in CACHES:
                        cache_fails_at[k] = min(cache_fails_at[k], rows.steps[rows.first_failing()])
            for k, rows in faulty.items() if tensor not in explained else ():
                side: Blame | None = "both" if blame.fails_there_too(rows, faulty.get(_OTHER[k])) else k
                if k == "b" and not self._referee.decoder and tensor not in CACHES:
                    side = None  # A is its own referee, and cannot be held against it
                self._ledger.add(
                    self._ledger.evidence.faults, rows, side, self._method(tensor), scenes[k][tensor]
                )

    def _own_fault(self, side: Letter, rows: Compared, other: Compared | None, explained: bool) -> Compared:
        """`rows`, with those excused that the user ignores or that the other side shares."""
        ledger, reach = self._ledger, self._side_by_side.reach
        reach.add(rows)
        if side == "b":
            ledger.compared(rows)
        excused = rows.failing if ledger.ignores(rows) else np.zeros(len(rows.errors), bool)
        # B is the suspect: A's wider rounding is no excuse for it, but B's may hide what A also does.
        if (rows.failing & ~excused).any() and other is not None and (side == "a" or other.failing.any()):
            excused = blame.shared(rows, other)
            if excused.any() and not explained:
                who: Blame = "both" if other.failing.any() else side
                ledger.add(ledger.evidence.shared, rows.excusing(~excused), who, self._method(rows.tensor))
        reach.add(min(float(rows.errors[excused].max(initial=0)), 1.0))
        rows = rows.excusing(excused)
        if side == "b" or rows.failing.any():
            ledger.trail(rows)
        return rows

    def _method(self, tensor: str) -> Method:
        return "fixed" if self._plain else "exact" if tensor in CACHES else "replay"

    def _take_stock(
        self,
        side: Letter,
        layer: int | None,
        present: Sequence[str],
        scenes: Mapping[str, Scene],
        replayed: Replayed,
    ) -> None:
        evidence = self._ledger.evidence
        compared = evidence.compared.setdefault(self._ledger.request, {})
        judged = {*scenes, *replayed.folded}
        evidence.unpaired[side] |= {
            (layer, n) for n in present if (layer, n) not in compared and n not in judged
        }
        evidence.folded |= replayed.folded
        if "float16" in (
            self._sides[side].description.dtype,
            *(s.compared.format for name, s in replayed.scenes.items() if name not in _NARROW_ALONE),
        ):
            evidence.headroom += headroom(side, layer, replayed.tensors)
