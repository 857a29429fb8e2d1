"""The reference: it replays a side's trace, and can also run by itself as a side."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bisect_hooks.core.engine import Engine, Replaying, composite_of
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.measured import ReplayFacts
from bisect_hooks.core.names import label
from bisect_hooks.core.processed import recorded_inputs
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Output, Request, Weight
from bisect_hooks.core.wire import to_json
from bisect_hooks.engines.reference.adapted import AdaptedWeights
from bisect_hooks.engines.reference.encoder import ReferenceEncoder
from bisect_hooks.engines.reference.fingerprints import AsHeld
from bisect_hooks.engines.reference.loading import load_reference
from bisect_hooks.engines.reference.operations import operations_of
from bisect_hooks.engines.reference.quantized import HeldWeights
from bisect_hooks.engines.reference.ranks import AsRank
from bisect_hooks.engines.reference.replay import Learned, Replay
from bisect_hooks.engines.reference.side import LONG_PASS, Stretch, is_foreign, stretches
from bisect_hooks.engines.reference.tower_replay import TowerReplay
from bisect_hooks.engines.reference.tower_span import TowerSpan, with_pixels_of_side
from bisect_hooks.engines.reference.towers import (
    Ran,
    as_refusal,
    run_towers,
    stand_in_for_towers,
)
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch import hooks
from bisect_hooks.engines.torch.attention import AttentionWatcher
from bisect_hooks.engines.torch.engine import TorchEngine
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Member
from bisect_hooks.engines.torch.model_class import generates
from bisect_hooks.engines.torch.state import Snapshot, substituted
from bisect_hooks.engines.torch.towers.inputs import Inputs


def load(settings: Settings) -> Engine:
    if settings.get("dtype", "float32") != "float32":
        raise Refusal("The reference runs in float32 only. For another format, use engine=torch.")
    model, weights = load_reference(settings)
    return (ReferenceEngine if generates(model, settings) else ReferenceEncoder)(model, weights, settings)


class ReferenceEngine(TorchEngine, AsRank):
    def __init__(self, model: Any, weights: StoredWeights, settings: Settings) -> None:
        self._stored = weights
        super().__init__(model, settings, every_module=True)
        self._options["use_cache"] = True
        vars(model.generation_config).update(prefill_chunk_size=None)
        paths = {member.path for member in self._layout.members}
        # The layers, and the outermost of the modules beside them.
        self._units = [member for member in self._layout.members if member.caller not in paths]
        self._as_held = AsHeld(self)
        self._ran: dict[tuple[Path, int, int], Ran] = {}  # by a trace's path, request and sequence
        self._fresh = Snapshot(model)
        with weights.as_stored():
            self._operations = tuple(operations_of(model, self._layout))

    def describe(self) -> Description:
        return replace(super().describe(), engine="reference", operations=self._operations)

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        layers = self._layout.layers
        with self._stored.as_stored(None if layer is None or layer >= len(layers) else layers[layer].module):
            return super().weights(layer)

    def replay(self, side: Trace, requests: Sequence[Request], how: Replaying, folder: Path) -> None:
        foreign = is_foreign(side)
        stepwise = self._needs_steps(side) if how.stepwise is None else how.stepwise
        writer, failed = TraceWriter(folder), False
        held = HeldWeights(side, how.weights, self._stored, self._model, self._layout)
        adapted = AdaptedWeights(how.adapted, self._model, self._layout, self._stored)
        sequences: list[Learned] = []
        towers: list[TowerReplay | TowerSpan] = []
        self._ran = {key: ran for key, ran in self._ran.items() if key[0] == side.path}
        for request in requests:
            for sequence in range(len(request.sequences)):
                sequences.append(learned := Learned())
                inputs = self._inputs_of(side, request, sequence)
                if ran := self._run_towers(side, request, sequence, inputs, how):
                    towers.append(ran.replay)
                for stretch in stretches(side, request, sequence):
                    replay = Replay(
                        stretch,
                        self._stored,
                        held,
                        self._description.origins,
                        learned,
                        writer,
                        foreign,
                        ran.judged if ran else (),
                    )
                    self._follow(stretch, stepwise, replay, held, adapted, inputs, ran)
                    failed |= replay.failed
        conventions = tuple(sorted({name for learned in sequences for name in learned.conventions}))
        explanations = tuple(found for learned in sequences for found in learned.explanations)
        facts = ReplayFacts(stepwise, foreign, failed, conventions, explanations)
        for tower in towers:
            facts = facts.with_towers(tower.points, tower.explanations)
            for rows in tower.rows:
                writer.add(rows)
        outputs = tuple(tuple(Output(tokens) for tokens in request.forced or ()) for request in requests)
        prints = self._as_held.by(side)
        writer.finish(
            Manifest(self.describe(), tuple(requests), outputs, settings=to_json(facts), weights=prints)
        )

    def _inputs_of(self, side: Trace, request: Request, sequence: int) -> Inputs:
        shown = recorded_inputs(side, request.index, sequence)
        if side.manifest.description.tower_format and composite_of(request, sequence):
            return with_pixels_of_side(self.processor.inputs(request, sequence), shown)
        return shown

    def _run_towers(
        self, side: Trace, request: Request, sequence: int, inputs: Inputs, how: Replaying
    ) -> Ran | None:
        """Once for a trace, however often its decoder is replayed."""
        key, recorded = (side.path, request.index, sequence), side.points(request.index, sequence)
        if self._towers.roots and (inputs or request.encoder_ids) and key not in self._ran:
            replay = TowerReplay(
                side, request.index, sequence, self._towers, self._stored, self._description, how.weights
            )
            prefill = replace(request.alone(sequence), steps=1, forced=None)

            def drive() -> None:
                self._drive(Generation(prefill, replay), [inputs])

            try:
                if side.manifest.description.tower_format:
                    self._ran[key] = self._run_span(side, request, sequence, drive)
                else:
                    self._ran[key] = run_towers(self._towers, replay, recorded, drive)
            finally:
                self._fresh.restore()
        return self._ran.get(key)

    def _run_span(self, side: Trace, request: Request, sequence: int, drive: Callable[[], None]) -> Ran:
        prompt = composite_of(request, sequence)
        marks = self.processor.placeholder_ids(prompt) if prompt else set()
        positions = [at for at, token in enumerate(request.sequences[sequence]) if token in marks]
        first_layer = self._layout.layers[0].module
        span = TowerSpan(side, request.index, sequence, positions, self._towers, first_layer, self._stored)
        with as_refusal():
            span.judge(drive)
        return Ran(span, span.outputs, judged=positions)

    def _needs_steps(self, side: Trace) -> bool:
        """One prefill of all tokens is cheaper. But it shows no state, and some RoPEs change with the length."""
        kinds = " ".join(str(getattr(member, "rope_type", "")) for member in self._model.modules())
        has_state = any(tensor.endswith("_state") for _, tensor in side.names())
        return has_state or "dynamic" in kinds or "longrope" in kinds

    def _follow(
        self,
        stretch: Stretch,
        stepwise: bool,
        replay: Replay,
        held: HeldWeights,
        adapted: AdaptedWeights,
        inputs: Inputs,
        ran: Ran | None,
    ) -> None:
        if stretch.prompt_length >= LONG_PASS:
            gc.collect()  # a cycle holds the KV cache of the pass before
        generation = _Following(stretch.as_request(stepwise), replay, _aliases_without_rows(stretch.trace))
        steps_at_once = 1 if stepwise else len(stretch.steps)
        with ExitStack() as stack:
            stack.callback(self._fresh.restore)
            if ran:
                stand_in_for_towers(stack, self._towers, ran)
            watcher = hooks.install(
                stack, self._layout, self._description, generation, lambda layer, tensor: True
            )
            assert watcher is not None
            replay.attach(generation, watcher)
            for unit in self._units:
                if unit.layer is not None:
                    offer = partial(_offer_state, watcher, unit.layer)
                    stack.enter_context(unit.module.register_forward_hook(offer))
            for module, unit in {unit.module: unit for unit in reversed(self._units)}.items():
                call = partial(replay.call, unit, partial(type(module)._call_impl, module))
                call = partial(_call_holding, held, adapted, unit, call)
                stack.enter_context(substituted(vars(module), "_call_impl", call))
            stack.enter_context(
                self._model.register_forward_pre_hook(partial(_keep_logits, steps_at_once), with_kwargs=True)
            )
            stack.enter_context(
                self._model.register_forward_hook(partial(_offer_logits, generation, steps_at_once))
            )
            with as_refusal():
                self._drive(generation, [inputs])


class _Following(Generation):
    """It takes the side's aliases as they are, and learns none."""

    def is_alias(self, own: str, earlier: str) -> bool:
        return self._aliases is not None and self._aliases.get(own) == earlier


def _call_holding(
    held: HeldWeights,
    adapted: AdaptedWeights,
    unit: Member,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with adapted.in_place(unit), held.in_place(unit.layer, unit.module):
        return call(*args, **kwargs)


def _aliases_without_rows(side: Trace) -> dict[str, str]:
    recorded = {label(layer, tensor) for layer, tensor in side.names()}
    return {own: other for own, other in side.manifest.description.aliases.items() if own not in recorded}


def _offer_state(watcher: AttentionWatcher, layer: int, *_: Any) -> None:
    watcher.offer_state(layer)


def _keep_logits(count: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {key: count for key in ("logits_to_keep", "num_logits_to_keep") if key in kwargs}


def _offer_logits(generation: Generation, count: int, module: Any, args: Any, output: Any) -> None:
    logits = output["logits"][:, -count:]
    generation.offer_columns(None, "logits", logits, generation.end - logits.shape[1])
