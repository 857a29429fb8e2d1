"""The built-in decoder as a referee: it takes each side's sequence through its own operations, layer by layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bisect_cli.judge.allowance import Arithmetic, Operand, judge_replay
from bisect_cli.judge.conventions import folded
from bisect_cli.judge.faults import FaultContext
from bisect_cli.judge.recorded import Pair, Recorded
from bisect_cli.judge.replayed import Replayed, Replayer, SideWeights
from bisect_cli.judge.results import Letter
from bisect_cli.judge.rows import Compared
from bisect_cli.recording.adapted import AdaptedCheckpoint
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.related import require_known_tokens
from bisect_cli.referee.interface import Fingerprints, Referee
from bisect_cli.referee.module_paths import module_path, operations_of
from bisect_cli.referee.weights import TrueWeights, stage_of_weight
from bisect_hooks.core.distance import norms
from bisect_hooks.core.history import History
from bisect_hooks.core.names import CACHES, LINEARS, NORMS
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Operation, Weight
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.decoder.referee import DecoderLayer, Given, Grid, Replay

Run = Callable[[Mapping[str, Given], Spec, Mapping[str, Weight]], Replay]
INPUT_DRAWS = 2.0  # two independent roundings of one input are 1.4 times as far apart as each is from it


class DecoderReferee(Referee):
    name = "the built-in decoder"
    spec: Spec

    @classmethod
    def on_checkpoint(cls, checkpoint: Checkpoint) -> DecoderReferee:
        referee = cls(checkpoint.spec, None)
        referee.checkpoint, referee.own_weights = checkpoint, True
        return referee

    def prepare(self, passes: Passes, traces: Traces) -> None:
        for recording in filter(None, (passes.a.recording, passes.b.recording)):
            require_known_tokens(self.spec, recording)

    def replayers(self, sides: Pair) -> dict[Letter, Replayer]:
        both: dict[Letter, Recorded] = {"b": sides.b, "a": sides.a}
        return {k: DecoderReplayer(side, self.spec) for k, side in both.items() if len(side.grid.steps)}

    def true_weights(self, layer: int | None, stage: str, prints: Fingerprints, replays: bool) -> TrueWeights:
        sides = list(prints.values())
        if self.checkpoint:
            values = {
                n: w for n, w in self.checkpoint.weights(layer).items() if stage_of_weight(layer, n) == stage
            }
            return TrueWeights(layer, values, {}, sides, on_disk=self.checkpoint.on_disk)
        if not replays:
            return super().true_weights(layer, stage, prints, replays)
        return TrueWeights(layer, self.weights(layer, list(prints["a"])), prints["a"], sides)

    def weights(self, layer: int | None, names: Sequence[str]) -> Mapping[str, Weight]:
        return self.checkpoint.weights(layer) if self.checkpoint else super().weights(layer, names)

    def unadapted(self, layer: int | None, names: Sequence[str]) -> Mapping[str, Weight]:
        return self.checkpoint.base.weights(layer) if isinstance(self.checkpoint, AdaptedCheckpoint) else {}

    def operations(self, layer: int | None) -> Sequence[Operation]:
        if layer is not None and layer >= len(self.spec.layers):
            return ()
        names = [name + suffix for name in (*NORMS, *LINEARS) for suffix in ("", ".bias")]
        return list(operations_of(self.spec, self.weights(layer, names), layer))

    def module_of(self, layer: int | None, tensor: str) -> str | None:
        known = self.checkpoint and (layer is None or layer < len(self.spec.layers))
        return module_path(self.spec, self.weights(layer, []) if known else {}, layer, tensor)

    def release(self) -> None:
        if self.checkpoint:
            self.checkpoint.release()


class DecoderReplayer:
    def __init__(self, side: Recorded, spec: Spec) -> None:
        self._side, self._spec, self._grid = side, spec, side.grid
        self._x = np.zeros((len(self._grid.steps), 0), np.float32)
        self._layer_input = Operand("float32", np.zeros(len(self._grid.steps)))

    def stage(
        self, layer: int | None, last: str, weights: SideWeights, caches: Sequence[History]
    ) -> Replayed:
        if layer is not None:
            return self._layer(layer, weights, *caches[:2])
        return {"embed": self._embed, "final_norm": self._final_norm, "logits": self._logits}[last](weights)

    def _embed(self, weights: SideWeights) -> Replayed:
        grid = self._grid  # a cause replays later, when the logits have narrowed it

        def run(given: Mapping[str, Given], spec: Spec, used: Mapping[str, Weight]) -> Replay:
            return DecoderLayer(spec, used, grid).embed(self._side.tokens, given)

        return self._judge(None, ["embed"], "embed", weights, run)

    def _layer(self, layer: int, weights: SideWeights, keys: History, values: History) -> Replayed:
        x, grid = self._x, self._grid

        def run(given: Mapping[str, Given], spec: Spec, used: Mapping[str, Weight]) -> Replay:
            referee = DecoderLayer(spec, used, grid)
            replay = referee.replay(layer, x, given, keys, values)
            if "attn" in given and any(
                len(rows.positions) for h in (keys, values) if h.written for rows in h.cached
            ):
                _take_nearer(replay, referee.replay(layer, x, given, keys, values, fresh=False))
            return replay

        tensors = [name for name in self._side.tensors(layer) if name not in CACHES]
        return self._judge(layer, tensors, "out", weights, run, keys, values)

    def _final_norm(self, weights: SideWeights) -> Replayed:
        x, grid = self._x, self._grid
        return self._judge(
            None,
            ["final_norm"],
            "final_norm",
            weights,
            lambda given, spec, used: DecoderLayer(spec, used, grid).final_norm(x, given),
        )

    def _logits(self, weights: SideWeights) -> Replayed:
        """Only each step's newest row has logits."""
        grid, rows = self._grid, self._grid.positions == self._grid.lengths - 1
        x, self._grid = self._x[rows], Grid(grid.steps[rows], grid.positions[rows], grid.prompt_length)
        self._x, self._layer_input = x, Operand(self._layer_input.format, self._layer_input.carried[rows])

        def run(given: Mapping[str, Given], spec: Spec, used: Mapping[str, Weight]) -> Replay:
            return DecoderLayer(spec, used, self._grid).logits(x, given)

        return self._judge(None, ["logits"], "logits", weights, run)

    def _judge(
        self,
        layer: int | None,
        tensors: list[str],
        last: str,
        weights: SideWeights,
        run: Run,
        keys: History | None = None,
        values: History | None = None,
    ) -> Replayed:
        grid, spec, layer_input = self._grid, self._spec, self._layer_input
        if not len(grid.steps):
            return Replayed()
        given = {name: rows for name in tensors if (rows := self._side.given(layer, name, grid))}
        arithmetic = self._arithmetic(weights)

        def judged(given: Mapping[str, Given]) -> tuple[Replay, dict[str, Compared], dict[str, Operand]]:
            replay = run(given, spec, weights.used)
            compared, flows = judge_replay(layer, replay, grid, spec, arithmetic, layer_input)
            rounding = [name for name in arithmetic.input_formats if name in compared]
            if any(compared[name].failing.any() for name in rounding):
                # Which kernel runs can depend on the batch, and one that leaves its input exact is right too.
                exact = run(given, spec, {n: replace(w, input_format=None) for n, w in weights.used.items()})
                gaps = {name: norms(replay.own[name] - exact.own[name]) for name in compared}
                for name in rounding:
                    _take_nearer(replay, exact, name)
                compared, flows = judge_replay(layer, replay, grid, spec, arithmetic, layer_input)
                if any(held.quantizer for held in weights.fingerprints.values()):
                    # Such a kernel rounds on a grid of its own: by about as much as here, but not alike.
                    for name, rows in compared.items():
                        wider = rows.allowances + INPUT_DRAWS * np.nan_to_num(
                            gaps[name] / rows.scale, posinf=0
                        )
                        compared[name] = replace(rows, allowances=wider)
            return replay, compared, flows

        def without(names: frozenset[str]) -> dict[str, Given]:
            return {name: rows for name, rows in given.items() if name not in names}

        replay, compared, flows = judged(given)
        inside: frozenset[str] = frozenset()
        if inside := folded(compared, replay.own, lambda n: judged(without(n))[1]):
            given = without(inside)
            replay, compared, flows = judged(given)
        if last in flows:
            self._x, self._layer_input = replay.flowed[last], flows[last]

        def context(name: str) -> FaultContext:
            loaded = self._side.description.spec
            return FaultContext(
                compared[name],
                grid.prompt_length,
                spec,
                loaded,
                replay.flowed,
                weights.used,
                keys,
                values,
                lambda spec, used: run(given, spec, used).own[name],
                frozenset(replay.own.keys() - given.keys()),
            )

        made = _unrecorded(layer, replay, flows, grid)
        return Replayed(
            {name: context(name) for name in compared},
            inside,
            made,
            replay.flowed,
            lambda used: run(given, spec, used),
        )

    def _arithmetic(self, weights: SideWeights) -> Arithmetic:
        prints = weights.fingerprints
        input_formats = {name: print_.input_format for name, print_ in prints.items() if print_.input_format}
        slack = dict(weights.slack)
        if "router" in prints:  # an expert block is judged whole
            slack["mlp_out"] = sum(slack.get(name, 0.0) for name in ("gate", "up", "mlp_out"))
        return Arithmetic(self._side.description, input_formats, slack)


def _take_nearer(replay: Replay, other: Replay, tensor: str = "attn") -> None:
    """With a lossy cache, some engines attend to a step's own keys as made and others as stored. Both are right."""
    side, first, second = replay.flowed[tensor], replay.own[tensor], other.own[tensor]
    with np.errstate(all="ignore"):
        nearer = np.linalg.norm(second - side, axis=1) < np.linalg.norm(first - side, axis=1)
    replay.own[tensor] = np.where(nearer[:, None], second, first)


def _unrecorded(
    layer: int | None, replay: Replay, flows: Mapping[str, Operand], grid: Grid
) -> dict[str, Compared]:
    made = {}
    for cache, names in (("k_cache", ("k_rope", "k_norm", "k")), ("v_cache", ("v",))):
        name = next((name for name in names if name in replay.own), None)
        if name is not None and flows[name].carried.any():
            values, ones = replay.flowed[name], np.ones(len(grid.steps))
            rows = Compared(layer, name, grid.steps, grid.positions, values, values, ones, 0 * ones, ones)
            made[cache] = replace(rows, allowances=flows[name].carried)
    return made
