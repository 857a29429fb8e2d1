"""The reference's part in a replay of towers: their inputs from the side's trace, and their outputs for the decoder."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.names import TOWER
from bisect_hooks.engines.reference.call import Reached
from bisect_hooks.engines.reference.roots import keeping_outputs, wrap_roots
from bisect_hooks.engines.reference.tower_replay import TowerReplay
from bisect_hooks.engines.reference.tower_span import TowerSpan
from bisect_hooks.engines.torch.state import substituted
from bisect_hooks.engines.torch.towers.structure import Towers


@dataclass
class Ran:
    """What the towers gave the decoder, in a replay that went on from the side's values."""

    replay: TowerReplay | TowerSpan
    outputs: dict[str, list[Any]] = field(default_factory=dict)  # by a root's path, for each of its calls
    projections: dict[str, torch.Tensor] = field(default_factory=dict)  # of the encoder's output, by path
    judged: Sequence[int] = ()  # the positions of `embed` that were judged here, as the end of a span


@contextmanager
def as_refusal() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError) as error:
        raise Refusal(
            f"transformers {transformers.__version__} failed in the replay: {first_line(error)}."
        ) from error


def run_towers(
    towers: Towers, replay: TowerReplay, recorded: Sequence[str], drive: Callable[[], None]
) -> Ran:
    """`drive` starts the generation, which ends where the decoder would begin. `recorded` are the side's points."""
    ran = Ran(replay)

    def stop() -> None:
        raise Reached

    with ExitStack() as stack, torch.no_grad(), as_refusal():
        replay.install(stack)
        wrap_roots(stack, towers, keeping_outputs(ran.outputs))
        replay.watcher.on_decoder = stop
        with suppress(Reached):
            drive()
        states = (replay.watcher.decoder_inputs or {}).get("encoder_hidden_states")
        for part in towers.parts if states is not None else ():
            if part.reads_encoder and TOWER + part.path in recorded:
                ran.projections[part.path] = part.module(states)
    return ran


def stand_in_for_towers(stack: ExitStack, towers: Towers, ran: Ran) -> None:
    """The decoder gets what the side's got, and no tower runs again."""
    for part in towers.parts:
        if outputs := ran.outputs.get(part.path):
            calls = itertools.cycle(outputs)
            stack.enter_context(substituted(vars(part.module), "_call_impl", partial(_next_of, calls)))
        elif part.path in ran.projections:
            give = partial(_projection, ran.projections[part.path])
            stack.enter_context(part.module.register_forward_hook(give, prepend=True))
    if towers.decoder and isinstance(ran.replay, TowerReplay):
        give = partial(_decoder_inputs, ran.replay.watcher.decoder_inputs or {})
        stack.enter_context(towers.decoder.module.register_forward_pre_hook(give, with_kwargs=True))


def _next_of(outputs: Iterator[Any], /, *args: Any, **kwargs: Any) -> Any:
    return next(outputs)


def _projection(given: torch.Tensor, module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
    return given.to(output.dtype) if given.shape == output.shape else output


def _decoder_inputs(given: dict[str, torch.Tensor], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A pass that holds the prompt may hold later tokens too."""
    for key, tensor in given.items():
        own = kwargs.get(key)
        if isinstance(own, torch.Tensor) and own.ndim == 3 and own.shape[1] >= tensor.shape[1]:
            kwargs[key] = torch.cat([tensor, own[:, tensor.shape[1] :]], 1)
    return args, kwargs
