"""The reference: it replays a side's trace, and can also run by itself as a side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from bisect_hooks.core.engine import Engine, Replaying
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.formats import FLOATS
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.measured import ReplayFacts
from bisect_hooks.core.names import label, unlabel
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.sketch import fingerprint
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Fingerprint, Output, Request, Weight
from bisect_hooks.core.wire import to_json
from bisect_hooks.engines.reference.loading import load_reference
from bisect_hooks.engines.reference.operations import operations_of
from bisect_hooks.engines.reference.quantized import HeldWeights
from bisect_hooks.engines.reference.replay import Learned, Replay
from bisect_hooks.engines.reference.side import Stretch, stretches
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch import hooks
from bisect_hooks.engines.torch.attention import AttentionWatcher
from bisect_hooks.engines.torch.engine import TorchEngine
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Member
from bisect_hooks.engines.torch.state import Snapshot, substituted


def load(settings: Settings) -> Engine:
    if settings.get("dtype", "float32") != "float32":
        raise Refusal("The reference runs in float32 only. For another format, use engine=torch.")
    return ReferenceEngine(*load_reference(settings), settings)


class ReferenceEngine(TorchEngine):
    def __init__(self, model: Any, weights: StoredWeights, settings: Settings) -> None:
        self._stored = weights
        super().__init__(model, settings, every_module=True)
        self._options["use_cache"] = True
        vars(model.generation_config).update(prefill_chunk_size=None)
        paths = {member.path for member in self._layout.members}
        # The layers, and the outermost of the modules beside them.
        self._units = [member for member in self._layout.members if member.caller not in paths]
        self._fingerprints: dict[tuple[str, str], Fingerprint] = {}
        for module in {unit.module for unit in self._units}:
            vars(module)["_call_impl"] = partial(self._call_widened, module, module._call_impl)
        self._fresh = Snapshot(model)
        with weights.as_stored():
            self._operations = tuple(operations_of(model, self._layout))

    def describe(self) -> Description:
        return replace(super().describe(), engine="reference", operations=self._operations)

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        with self._stored.as_stored():
            return super().weights(layer)

    def replay(self, side: Trace, requests: Sequence[Request], how: Replaying, folder: Path) -> None:
        own = side.manifest.description
        foreign = (
            own.engine not in ("torch", "reference")
            or own.versions.get("transformers") != transformers.__version__
        )
        stepwise = self._needs_steps(side) if how.stepwise is None else how.stepwise
        writer, failed = TraceWriter(folder), False
        held = HeldWeights(side, how.weights, self._stored)
        sequences: list[Learned] = []
        for request in requests:
            for sequence in range(len(request.sequences)):
                sequences.append(learned := Learned())
                for stretch in stretches(side, request, sequence):
                    replay = Replay(
                        stretch, self._stored, held, self._description.origins, learned, writer, foreign
                    )
                    self._follow(stretch, stepwise, replay, held)
                    failed |= replay.failed
        conventions = tuple(sorted({name for learned in sequences for name in learned.conventions}))
        explanations = tuple(found for learned in sequences for found in learned.explanations)
        facts = to_json(ReplayFacts(stepwise, foreign, failed, conventions, explanations))
        outputs = tuple(tuple(Output(tokens) for tokens in request.forced or ()) for request in requests)
        prints = dict(self._fingerprints_as_held(side))
        writer.finish(Manifest(self.describe(), tuple(requests), outputs, settings=facts, weights=prints))

    def _call_widened(self, module: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._stored.widened(module):
            return call(*args, **kwargs)

    def _needs_steps(self, side: Trace) -> bool:
        """One prefill of all tokens is cheaper. But it shows no state, and some RoPEs change with the length."""
        kinds = " ".join(str(getattr(member, "rope_type", "")) for member in self._model.modules())
        has_state = any(site.tensor.endswith("_state") for site in side.sites())
        return has_state or "dynamic" in kinds or "longrope" in kinds

    def _follow(self, stretch: Stretch, stepwise: bool, replay: Replay, held: HeldWeights) -> None:
        generation = _Following(stretch.as_request(stepwise), replay, _aliases_without_rows(stretch.trace))
        steps_at_once = 1 if stepwise else len(stretch.steps)
        with ExitStack() as stack:
            stack.callback(self._fresh.restore)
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
                call = partial(_call_holding, held, unit, partial(self._call_widened, module, call))
                stack.enter_context(substituted(vars(module), "_call_impl", call))
            stack.enter_context(
                self._model.register_forward_pre_hook(partial(_keep_logits, steps_at_once), with_kwargs=True)
            )
            stack.enter_context(
                self._model.register_forward_hook(partial(_offer_logits, generation, steps_at_once))
            )
            try:
                self._drive(generation)
            except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError) as error:
                raise Refusal(
                    f"transformers {transformers.__version__} failed in the replay: {first_line(error)}."
                ) from error

    def _fingerprints_as_held(self, side: Trace) -> Iterator[tuple[str, Fingerprint]]:
        """Of the checkpoint's weights, each rounded to the format in which the side holds it."""
        by_layer: dict[int | None, dict[str, str]] = {}
        for text, held in side.manifest.weights.items():
            layer, name = unlabel(text)
            by_layer.setdefault(layer, {})[name] = held.format
        for layer, formats in by_layer.items():
            for name, weight in self.weights(layer).items():
                if name in formats:
                    format = formats[name] if formats[name] in FLOATS.keys() - {weight.format} else "float32"
                    key = label(layer, name), format
                    if key not in self._fingerprints:
                        self._fingerprints[key] = fingerprint(weight, None if format == "float32" else format)
                    yield key[0], self._fingerprints[key]


class _Following(Generation):
    """It takes the side's aliases as they are, and learns none."""

    def is_alias(self, own: str, earlier: str) -> bool:
        return self._aliases is not None and self._aliases.get(own) == earlier


def _call_holding(
    held: HeldWeights, unit: Member, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with held.in_place(unit.layer, unit.module):
        return call(*args, **kwargs)


def _aliases_without_rows(side: Trace) -> dict[str, str]:
    recorded = {label(site.layer, site.tensor) for site in side.sites()}
    return {own: other for own, other in side.manifest.description.aliases.items() if own not in recorded}


def _offer_state(watcher: AttentionWatcher, layer: int, *_: Any) -> None:
    watcher.offer_state(layer)


def _keep_logits(count: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {key: count for key in ("logits_to_keep", "num_logits_to_keep") if key in kwargs}


def _offer_logits(generation: Generation, count: int, module: Any, args: Any, output: Any) -> None:
    logits = output["logits"][:, -count:]
    generation.offer_columns(None, "logits", logits, generation.end - logits.shape[1])
