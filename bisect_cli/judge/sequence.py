"""Judges one request, a layer at a time: both sides against the referee, their caches, and each other."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bisect_cli.judge import blame
from bisect_cli.judge.cache import check_cache, check_inherited, check_stale
from bisect_cli.judge.drift import PlainRule
from bisect_cli.judge.evidence_log import EvidenceLog
from bisect_cli.judge.faults import FaultContext
from bisect_cli.judge.headroom import headroom
from bisect_cli.judge.modules import made_by_weights, own_faults
from bisect_cli.judge.ranks import Replicas
from bisect_cli.judge.recorded import Recorded, stage_of
from bisect_cli.judge.replayed import Replayed, Replayer, SideWeights
from bisect_cli.judge.results import Blame, Letter, Method
from bisect_cli.judge.rows import Compared
from bisect_cli.judge.side_by_side import SideBySide
from bisect_hooks.core.history import History
from bisect_hooks.core.names import BY_POSITION, CACHES, PADDING, in_order

_OTHER: dict[Letter, Letter] = {"b": "a", "a": "b"}
# A float16 cache or table of activations narrows these, and does not make a float16 model.
_NARROW_ALONE = ("attn", "attn_out", "act", "mlp_out")


class SequenceJudge:
    def __init__(
        self,
        a: Recorded,
        b: Recorded,
        replayers: Mapping[Letter, Replayer],
        plain: PlainRule | None,
        log: EvidenceLog,
    ) -> None:
        self._sides: dict[Letter, Recorded] = {"b": b, "a": a}
        self._plain, self._log = plain, log
        self._side_by_side = SideBySide(a, b, log)
        self._replicas = {
            k: Replicas(k, side, self._sides[_OTHER[k]], log)
            for k, side in self._sides.items()
            if side.trace.manifest.ranks > 1
        }
        self._replayers = replayers

    def stage(
        self, layer: int | None, last: str, weights: Mapping[Letter, SideWeights], wrong: Collection[str]
    ) -> dict[Letter, Replayed]:
        """A layer, or the tensor `last` outside the layers. `wrong` are the weights in which the sides differ."""
        present, caches, replayed, contexts = {}, {}, {}, {}
        for k, side in self._sides.items():
            present[k] = [
                name
                for name in side.tensors(layer)
                if layer is not None or stage_of(name, side.tensors(None)) == last
            ]
            caches[k] = [] if layer is None else [side.history(layer, cache) for cache in BY_POSITION]
            if k in self._replayers:
                replayed[k] = self._replayers[k].stage(layer, last, weights[k], caches[k])
            own = replayed.get(k, Replayed())
            contexts[k] = dict(own.contexts)
            if layer is not None:
                contexts[k] |= self._check_caches(k, layer, caches[k], own)
        modules = {name: module for own in replayed.values() for name, module in own.modules.items()}
        self._log.order = in_order(
            [*contexts["b"], *contexts["a"]] if modules else present["b"] + present["a"]
        )
        self._log.before_layers = last == "embed"

        # A wrong weight already accounts for the tensor that it makes.
        explained = {name.split(".")[0] for name in wrong}
        if modules:
            paths = [
                side.fingerprints[name].name
                for side in weights.values()
                for name in wrong
                if name in side.fingerprints
            ]
            explained = made_by_weights(paths, modules) | (explained & {"embed", "logits"})
        elif "router" in contexts["b"] and explained & {"gate", "up"}:
            explained.add("mlp_out")
        for k, replicas in self._replicas.items():
            contexts[k] = replicas.review(layer, present[k], contexts[k], explained)
        self._blame(contexts, explained, modules)
        if layer is not None and self._plain is None:
            self._check_stale(layer, caches)
            self._check_inherited(layer, caches)

        known = math.hypot(*(side.honest_error for side in weights.values()))
        if "b" in replayed:
            self._side_by_side.note_choices(layer, replayed["b"].tensors)
            # Where every module of both sides has passed, drift can only be rounding that the model has amplified.
            bounded = not (len(replayed) == 2 and all(own.modules for own in replayed.values()))
            judged = contexts["b"][last].compared if last in contexts["b"] else None
            self._side_by_side.guard(layer, last, known, judged, bounded)
        else:
            self._side_by_side.decide(
                layer, set(present["a"]) & set(present["b"]), self._plain, known, explained
            )
        for k in self._sides:
            self._take_stock(k, layer, present[k], contexts[k], replayed.get(k, Replayed()))
        return replayed

    def _check_caches(
        self, side: Letter, layer: int, caches: Sequence[History], replayed: Replayed
    ) -> dict[str, FaultContext]:
        contexts = {}
        for name, history in zip(BY_POSITION, caches):
            if rows := check_cache(layer, name, history, replayed.made.get(name)):
                self._log.evidence.cache_formats.add(rows.format)
                contexts[name] = self._cache_context(
                    side, self._plain.apply(rows) if self._plain else rows, caches
                )
        return contexts

    def _check_stale(self, layer: int, caches: Mapping[Letter, Sequence[History]]) -> None:
        log = self._log
        for k, own in caches.items():
            stale = check_stale(layer, own[0], *caches[_OTHER[k]][:2])
            if stale and stale.failing.any() and not log.ignores(stale):
                log.keep_errors(stale)
                log.add(log.evidence.faults, stale, k, "exact", self._cache_context(k, stale, own))

    def _check_inherited(self, layer: int, caches: Mapping[Letter, Sequence[History]]) -> None:
        log = self._log
        if log.evidence.faults or log.evidence.shared:
            return  # after a fault the sides' entries differ anyway
        for k in caches:
            for name, own, other in zip(CACHES, caches[k], caches[_OTHER[k]]):
                rows = check_inherited(layer, name, own, other)
                if rows and rows.failing.any() and not log.ignores(rows):
                    log.keep_errors(rows)
                    log.add(log.evidence.faults, rows, k, "drift", self._cache_context(k, rows, caches[k]))

    def _cache_context(self, side: Letter, rows: Compared, caches: Sequence[History]) -> FaultContext:
        loaded, length = self._sides[side].description.spec, len(self._sides[side].line.prompt)
        return FaultContext(rows, length, self._log.spec, loaded, keys=caches[0], values=caches[1])

    def _blame(
        self,
        contexts: Mapping[Letter, Mapping[str, FaultContext]],
        explained: Collection[str],
        modules: Mapping[str, str],
    ) -> None:
        # A wrong cache accounts for `attn` from that step on.
        cache_fails_at = dict.fromkeys(contexts, np.inf)
        faulty: dict[Letter, dict[str, Compared]] = {k: {} for k in contexts}
        for tensor in in_order([*contexts["b"], *contexts["a"]]):
            both = {k: contexts[k][tensor].compared for k in contexts if tensor in contexts[k]}
            if modules and tensor not in BY_POSITION:
                both = {k: self._only_rows_in_full(k, rows) for k, rows in both.items()}
            for k, rows in both.items():
                rows = rows.excusing(rows.steps >= cache_fails_at[k]) if tensor == "attn" else rows
                rows = self._own_fault(k, rows, both.get(_OTHER[k]), tensor in explained)
                if rows.failing.any():
                    if tensor not in explained:
                        faulty[k][tensor] = rows
                    if tensor in CACHES:
                        cache_fails_at[k] = min(cache_fails_at[k], rows.steps[rows.first_failing()])
        for k, failing in faulty.items():
            own = own_faults(failing, modules) if modules else failing
            for tensor, rows in own.items():
                who: Blame = "both" if blame.fails_there_too(rows, faulty[_OTHER[k]].get(tensor)) else k
                self._log.add(self._log.evidence.faults, rows, who, self._method(tensor), contexts[k][tensor])

    def _only_rows_in_full(self, letter: Letter, rows: Compared) -> Compared:
        """A row of which only the layer's ends were recorded is too coarse to convict. It is worth a closer look."""
        side = self._sides[letter]
        in_full = side.trace.manifest.watch.keeps_in_full(rows.positions, len(side.line.prompt))
        suspects = self._log.evidence.suspects.setdefault(letter, {})
        if not self._log.ignores(rows):
            for row in np.flatnonzero(rows.failing & ~in_full):
                position, excess = int(rows.positions[row]), float(rows.errors[row] / rows.allowances[row])
                suspects[position] = max(suspects.get(position, 0.0), excess)
        return rows.excusing(~in_full)

    def _own_fault(self, side: Letter, rows: Compared, other: Compared | None, explained: bool) -> Compared:
        """`rows`, with those excused that the user ignores or that the other side shares."""
        log, drift_bound = self._log, self._side_by_side.drift_bound
        drift_bound.add(rows)
        if side == "b":
            log.compared(rows)
        excused = rows.failing if log.ignores(rows) else np.zeros(len(rows.errors), bool)
        # B is the suspect: A's wider rounding is no excuse for it, but B's may hide what A also does.
        if (rows.failing & ~excused).any() and other is not None and (side == "a" or other.failing.any()):
            excused = blame.shared(rows, other)
            if excused.any() and not explained:
                who: Blame = "both" if other.failing.any() else side
                log.add(log.evidence.shared, rows.excusing(~excused), who, self._method(rows.tensor))
        drift_bound.add(min(float(rows.errors[excused].max(initial=0)), 1.0))
        rows = rows.excusing(excused)
        if side == "b" or rows.failing.any():
            log.keep_errors(rows)
        return rows

    def _method(self, tensor: str) -> Method:
        return "fixed" if self._plain else "exact" if tensor in BY_POSITION else "replay"

    def _take_stock(
        self,
        side: Letter,
        layer: int | None,
        present: Sequence[str],
        contexts: Mapping[str, FaultContext],
        replayed: Replayed,
    ) -> None:
        evidence = self._log.evidence
        compared = evidence.compared.setdefault(self._log.request, {})
        judged = {*contexts, *replayed.folded, *replayed.conventions}
        evidence.unpaired[side] |= {
            (layer, n)
            for n in present
            if (layer, n) not in compared and n not in judged and not n.endswith(f":{PADDING}")
        }
        evidence.folded |= replayed.folded
        evidence.conventions |= replayed.conventions
        if "float16" in (
            self._sides[side].description.dtype,
            *(s.compared.format for name, s in replayed.contexts.items() if name not in _NARROW_ALONE),
        ):
            evidence.headroom += headroom(side, layer, replayed.tensors)
