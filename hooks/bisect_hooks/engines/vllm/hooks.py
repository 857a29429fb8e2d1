"""Hooks on one rank's modules. They fire only in Python, so compiled code and CUDA graphs are set aside."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from bisect_hooks.core.names import IN_LAYER, OUTSIDE
from bisect_hooks.engines.torch.state import substituted
from bisect_hooks.engines.vllm.structure import Structure
from bisect_hooks.modules.places import Place

Offer = Callable[[int | None, str, torch.Tensor], None]  # of all the pass's rows, before they are overwritten
_UNHOOKED = ("rope", "experts", "embed", "embed.positions", "logits")


def uncompile(stack: ExitStack, runner: Any) -> None:
    for module in runner.get_model().modules():
        if hasattr(module, "do_not_compile"):
            stack.enter_context(substituted(vars(module), "do_not_compile", True))
    if hasattr(runner, "cudagraph_dispatcher"):
        stack.enter_context(substituted(vars(runner.cudagraph_dispatcher), "keys_initialized", False))


class Hooks:
    def __init__(self, structure: Structure, offer: Offer) -> None:
        self._structure, self._offer = structure, offer
        self._norm_adds = False  # whether a norm of the current layer has also added the residual

    def install(self, stack: ExitStack) -> None:
        structure = self._structure
        for place in structure.places:
            module = structure.modules[place.path]
            ours = set(place.tensors) <= {*IN_LAYER, *OUTSIDE}
            if place.role == "rope" and place.layer in structure.attention:
                rotated = partial(self._rotated, place.layer)
                stack.enter_context(structure.attention[place.layer].register_forward_pre_hook(rotated))
            # How a tensor that we do not know is spread over ranks cannot be told.
            elif place.role not in _UNHOOKED and (ours or structure.ranks == 1):
                before = partial(self._before, place)
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(self._after, place)))

    def _rotated(self, layer: int, module: Any, args: tuple[Any, ...]) -> None:
        for name, tensor in zip(("q_rope", "k_rope"), args):
            self._offer(layer, name, tensor)

    def _before(self, place: Place, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = next(filter(_is_float, (*args, *kwargs.values())), None)
        if place.role == "out":
            self._norm_adds = False
        if given is not None and place.input:
            self._offer(place.layer, place.input, given)
        elif given is not None and (place.layer, place.role) == (0, "out"):
            self._offer(None, "embed", given)

    def _after(self, place: Place, module: Any, args: tuple[Any, ...], output: Any) -> None:
        first, *rest = output if isinstance(output, tuple) else (output,)
        if not _is_float(first):
            return
        residual = rest[0] if rest and _is_float(rest[0]) and rest[0].shape == first.shape else None
        if place.role == "out" and residual is not None and self._norm_adds:
            first = first + residual  # the layer leaves its last sum to the next norm
        self._norm_adds |= residual is not None
        for name, part in zip(place.tensors, self._structure.split(place, first, -1)):
            self._offer(place.layer, name, part)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
