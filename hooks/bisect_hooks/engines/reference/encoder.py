"""The reference for a model with no decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisect_hooks.core.engine import Replaying
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.measured import ReplayFacts
from bisect_hooks.core.names import TOWER
from bisect_hooks.core.processed import recorded_inputs
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Operation, Output, Request, Weight
from bisect_hooks.core.wire import to_json
from bisect_hooks.engines.reference.fingerprints import AsHeld
from bisect_hooks.engines.reference.ranks import AsRank
from bisect_hooks.engines.reference.side import is_foreign
from bisect_hooks.engines.reference.tower_replay import TowerReplay
from bisect_hooks.engines.reference.towers import as_refusal
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.arrays import to_host
from bisect_hooks.engines.torch.encoder import EncoderEngine
from bisect_hooks.modules.readout import offer_output


class ReferenceEncoder(EncoderEngine, AsRank):
    def __init__(self, model: Any, weights: StoredWeights, settings: Settings) -> None:
        super().__init__(model, settings)
        self._stored, self._as_held = weights, AsHeld(self)

    def describe(self) -> Description:
        keys = (f"{TOWER}{path}" for path in self._towers.parameters())
        operations = tuple(Operation(None, key.rpartition(".")[0], weights=(key,)) for key in keys)
        return replace(super().describe(), engine="reference", operations=operations)

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        with self._stored.as_stored():
            return super().weights(layer)

    def replay(self, side: Trace, requests: Sequence[Request], how: Replaying, folder: Path) -> None:
        writer = TraceWriter(folder)
        facts = ReplayFacts(False, is_foreign(side), False, (), ())
        for request in requests:
            for sequence in range(len(request.sequences)):
                replay = self._follow(side, request, sequence, how)
                for rows in replay.rows:
                    writer.add(rows)
                facts = facts.with_towers(replay.points, replay.explanations)
        outputs = tuple((Output((0,) * request.steps),) * len(request.sequences) for request in requests)
        prints = self._as_held.by(side)
        writer.finish(
            Manifest(self.describe(), tuple(requests), outputs, settings=to_json(facts), weights=prints)
        )

    def _follow(self, side: Trace, request: Request, sequence: int, how: Replaying) -> TowerReplay:
        """Alone, however the side batched it."""
        replay = TowerReplay(
            side, request.index, sequence, self._towers, self._stored, self._description, how.weights
        )
        with ExitStack() as stack, as_refusal():
            stack.callback(self._fresh.restore)
            replay.install(stack)
            [output] = self._forward(
                request.alone(sequence), [recorded_inputs(side, request.index, sequence)]
            )
            offer_output(replay, request.index, sequence, to_host(output), self._steps, "float32")
        return replay
