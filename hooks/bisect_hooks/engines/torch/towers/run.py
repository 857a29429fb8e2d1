"""Watches the towers during one request of a generative model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from bisect_hooks.core.names import TOWER
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.towers import offer_input
from bisect_hooks.core.types import Description, Watch, Weight
from bisect_hooks.engines.torch.arrays import PLAIN_FLOATS, format_of
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.towers.cross_cache import CrossCache
from bisect_hooks.engines.torch.towers.inputs import Inputs, batch_of
from bisect_hooks.engines.torch.towers.structure import Towers
from bisect_hooks.engines.torch.towers.watcher import TowerWatcher
from bisect_hooks.engines.torch.weights import weight_on_host


def offer_inputs(tap: Tap, request: int, inputs: Sequence[Inputs]) -> None:
    for sequence, own in enumerate(inputs):
        for key, values in own.items():
            offer_input(tap, request, sequence, key, values)


def watch_towers(
    stack: ExitStack, towers: Towers, generation: Generation, tap: Tap, watch: Watch, description: Description
) -> None:
    request = generation.request
    batch = batch_of(request.index, request.encoder_ids)
    watcher = TowerWatcher(towers, tap, batch, description, watch.tiles)
    watcher.install(stack)
    cross = CrossCache(watcher, tap, batch)

    def before_pass(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        cross.check(generation.step)
        cross.before_pass(stack, kwargs.values())

    if towers.decoder and not tap.replaces:
        stack.enter_context(towers.decoder.module.register_forward_pre_hook(before_pass, with_kwargs=True))


def tower_weights(towers: Towers) -> dict[str, Weight]:
    return {
        TOWER + path: Weight(weight_on_host(parameter), format_of(parameter.dtype), path)
        for path, parameter in towers.parameters().items()
        if parameter.dtype in PLAIN_FLOATS and not parameter.is_meta and parameter.numel()
    }
