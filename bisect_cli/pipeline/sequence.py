"""Judges one request, a layer at a time: both sides against the referee, their caches, and each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from bisect_cli.judge import blame
from bisect_cli.judge.cache import check_cache, check_stale
from bisect_cli.judge.drift import Jumps, PlainRule, Reach
from bisect_cli.judge.faults import Fault, Faults, Scene, finding
from bisect_cli.judge.headroom import headroom
from bisect_cli.judge.rows import Compared, median, pair
from bisect_cli.pipeline.evidence import Evidence, Trail
from bisect_cli.pipeline.recorded import Recorded
from bisect_cli.pipeline.referees import Referee
from bisect_cli.pipeline.replay import Replayed, Replayer
from bisect_cli.pipeline.sources import Letter
from bisect_cli.pipeline.weights import SideWeights
from bisect_cli.report.model import Blame, Method
from bisect_hooks.core.formats import coarsest, roundoff
from bisect_hooks.core.history import History
from bisect_hooks.core.names import CACHES, IN_LAYER, in_order, matches

Scenes = dict[Letter, dict[str, Scene]]
_OTHER: dict[Letter, Letter] = {"a": "b", "b": "a"}


class SequenceJudge:
    def __init__(
        self,
        a: Recorded,
        b: Recorded,
        patched: Mapping[Letter, Recorded],
        referee: Referee,
        plain: PlainRule | None,
        ignore: Sequence[str],
        evidence: Evidence,
    ) -> None:
        self._sides: dict[Letter, Recorded] = {"a": a, "b": b}
        self._referee, self._plain, self._ignore, self._evidence = referee, plain, ignore, evidence
        self._request, self._spec = b.line.number, referee.spec
        self._head_dim = self._spec.head_dim if self._spec else None
        self._replayers = {
            letter: Replayer(side, self._spec, patched.get(letter))
            for letter, side in self._sides.items()
            if self._spec
            and plain is None
            and (referee.decoder or letter in patched)
            and len(side.grid.steps)
        }
        self._reach, self._jumps = Reach(), Jumps(coarsest(side.description.dtype for side in (a, b)))
        self._flipped = False
        self._order: list[str] = []
        self._compared = evidence.compared.setdefault(self._request, set())

    def stage(
        self,
        layer: int | None,
        last: str,
        weights: Mapping[Letter, SideWeights],
        wrong: Mapping[str, Blame | None],
    ) -> dict[Letter, Replayed]:
        """A layer, or the tensor `last` outside the layers. `wrong` are the weights that were found wrong."""
        sides = self._sides
        present = {
            k: [n for n in side.tensors(layer) if layer is not None or n == last] for k, side in sides.items()
        }
        self._order = in_order(present["b"] + present["a"])
        caches = (
            {k: [side.history(layer, c) for c in CACHES] for k, side in sides.items()}
            if layer is not None
            else {}
        )
        replayed = {k: self._replay(k, layer, last, weights[k], caches.get(k, [])) for k in self._replayers}
        scenes: Scenes = {k: dict(replayed[k].scenes) if k in replayed else {} for k in sides}
        if layer is not None:
            for k in sides:
                scenes[k] |= self._check_caches(k, layer, caches[k], replayed.get(k, Replayed()))
                self._evidence.cache_formats |= {
                    scenes[k][c].compared.format for c in CACHES if c in scenes[k]
                }
        explained = {name.split(".")[0] for name in wrong}
        if "router" in scenes["b"] and explained & {"gate", "up"}:
            explained.add("mlp_out")
        self._blame(scenes, explained)
        if layer is not None and self._plain is None:
            self._check_stale(layer, caches)

        known = sum(
            found.error for side in weights.values() for found in side.distances.values() if found.error < 9
        )
        known += sum(
            roundoff(p.input_format)
            for w in weights.values()
            for p in w.fingerprints.values()
            if p.input_format
        )
        self._compare_sides(layer, last, present, known, explained)
        for k, side in sides.items():
            lone = [n for n in present[k] if (layer, n) not in self._compared and n not in scenes[k]]
            self._evidence.unpaired[k] |= {
                (layer, n) for n in lone if k not in replayed or n not in replayed[k].folded
            }
            if k in replayed:
                self._evidence.folded |= replayed[k].folded
                if "float16" in (
                    side.description.dtype,
                    *(scene.compared.format for scene in scenes[k].values()),
                ):
                    self._evidence.headroom += headroom(k, layer, replayed[k].tensors)
        return replayed

    def _replay(
        self, side: Letter, layer: int | None, last: str, weights: SideWeights, caches: Sequence[History]
    ) -> Replayed:
        replayer = self._replayers[side]
        if layer is not None:
            return replayer.layer(layer, weights, *caches)
        return {"embed": replayer.embed, "final_norm": replayer.final_norm, "logits": replayer.logits}[last](
            weights
        )

    def _check_caches(
        self, side: Letter, layer: int, caches: Sequence[History], replayed: Replayed
    ) -> dict[str, Scene]:
        scenes = {}
        for name, history in zip(CACHES, caches):
            if compared := check_cache(layer, name, history, replayed.made.get(name)):
                scenes[name] = self._cache_scene(
                    side, self._plain.apply(compared) if self._plain else compared, caches
                )
        return scenes

    def _cache_scene(self, side: Letter, compared: Compared, caches: Sequence[History]) -> Scene:
        loaded, length = self._sides[side].description.spec, len(self._sides[side].line.prompt)
        return Scene(compared, length, self._spec, loaded, keys=caches[0], values=caches[1])

    def _blame(self, scenes: Scenes, explained: set[str]) -> None:
        """A wrong weight already accounts for the tensor that it makes, and a wrong cache for `attn` from then on."""
        cache_fails_at = dict.fromkeys(scenes, np.inf)
        for tensor in in_order([*scenes["b"], *scenes["a"]]):
            both = {k: scenes[k][tensor] for k in scenes if tensor in scenes[k]}
            faulty: dict[Letter, Compared] = {}
            for k, scene in both.items():
                own, other = scene.compared, both[_OTHER[k]].compared if _OTHER[k] in both else None
                self._reach.add(own)
                if k == "b" and (tensor in CACHES or not np.isnan(own.errors).all()):
                    self._compared.add((own.layer, tensor))
                if matches(self._ignore, own.layer, tensor):
                    continue
                if tensor == "attn":
                    own = own.excusing(own.steps >= cache_fails_at[k])
                # B is the suspect: A's wider rounding is no excuse for it, but B's may hide what A also does.
                if own.failing.any() and other is not None and (k == "a" or other.failing.any()):
                    same = blame.shared(own, other)
                    if same.any() and tensor not in explained:
                        self._add(
                            self._evidence.shared, own.excusing(~same), "both" if other.failing.any() else k
                        )
                    own = own.excusing(same)
                if k == "b" or own.failing.any():
                    self._trail(own)
                if own.failing.any():
                    faulty[k] = own
                    if tensor in CACHES:
                        cache_fails_at[k] = min(cache_fails_at[k], own.steps[own.first_failing()])
            for k, own in faulty.items() if tensor not in explained else ():
                blamed: Blame | None = "both" if len(faulty) == 2 else k
                judged_both = self._referee.decoder or tensor in CACHES or k == "a"
                self._add(self._evidence.faults, own, blamed if judged_both else None, both[k])

    def _check_stale(self, layer: int, caches: Mapping[Letter, Sequence[History]]) -> None:
        for k, own in caches.items():
            stale = check_stale(layer, own[0], *caches[_OTHER[k]])
            if stale and stale.failing.any() and not matches(self._ignore, layer, "k_cache"):
                self._trail(stale)
                self._add(self._evidence.faults, stale, k, self._cache_scene(k, stale, own))

    def _compare_sides(
        self,
        layer: int | None,
        last: str,
        present: Mapping[Letter, list[str]],
        known: float,
        explained: set[str],
    ) -> None:
        """Under replay only a layer's output is needed, for the safety net. Otherwise this is what decides."""
        replays = "b" in self._replayers
        self._reach.add(known)
        for tensor in [n for n in self._order if n in present["a"] and n in present["b"]]:
            if replays and tensor not in (last, "router"):
                continue
            tables = [side.table(layer, tensor) for side in self._sides.values()]
            compared = pair(layer, tensor, tables[0], tables[1]) if tables[0] and tables[1] else None
            if compared is None or np.isnan(compared.errors).all():
                continue
            if tensor == "router":
                self._count_flips(compared)
            if tensor in ("out", "logits"):
                self._evidence.drift[self._request, layer] = median(compared.errors)
            if replays:
                if (
                    tensor == last
                    and not self._flipped
                    and (drift := self._reach.apply(compared)).failing.any()
                ):
                    self._add(self._evidence.beyond_reach, drift, None, method="drift")
                continue
            self._compared.add((layer, tensor))
            compared = self._plain.apply(compared) if self._plain else self._jumps.apply(compared, known)
            if not matches(self._ignore, layer, tensor):
                self._trail(compared)
                if compared.failing.any() and tensor not in explained and (self._plain or not self._flipped):
                    scene = Scene(compared, len(self._sides["b"].line.prompt), self._spec)
                    self._add(
                        self._evidence.faults, compared, None, scene, "fixed" if self._plain else "drift"
                    )

    def _count_flips(self, router: Compared) -> None:
        """A near-tie that flips an expert parts the sides honestly, and drift says nothing after it."""
        if self._spec and 0 < self._spec.top_k < router.actual.shape[1]:
            chosen = [
                np.sort(np.argsort(-x, axis=1)[:, : self._spec.top_k])
                for x in (router.expected, router.actual)
            ]
            flips = int((chosen[0] != chosen[1]).any(axis=1).sum())
            self._evidence.expert_flips += flips
            self._flipped |= flips > 0

    def _trail(self, compared: Compared) -> None:
        self._evidence.trails.setdefault(self._request, []).append(Trail.of(compared, self._head_dim))

    def _add(
        self,
        faults: Faults,
        rows: Compared,
        side: Blame | None,
        scene: Scene | None = None,
        method: Method | None = None,
    ) -> None:
        method = method or ("fixed" if self._plain else "exact" if rows.tensor in CACHES else "replay")
        before = self._order[: self._order.index(rows.tensor)] if rows.tensor in self._order else []
        rank = (
            max((IN_LAYER.index(name) for name in before if name in IN_LAYER), default=-1)
            + len(before) / 1000
        )
        found = finding(rows, self._request, method, side, self._head_dim)
        faults.add(Fault(found, scene and scene.about(rows), rank))
