"""Watches every module's inputs and outputs, for an architecture that we know nothing about."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from bisect_hooks.core.names import label
from bisect_hooks.core.types import Origin
from bisect_hooks.engines.torch.arguments import as_call, judged_arguments
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Layout, Member
from bisect_hooks.engines.torch.origins import source_of


class MemberWatcher:
    def __init__(self, generation: Generation, layout: Layout, origins: dict[str, Origin]) -> None:
        """`origins` grows by the points that turn up."""
        self._generation, self._layout, self._origins = generation, layout, origins
        self.running: list[Member] = []  # outermost first
        self.on_enter: Callable[[Member, Sequence[Any]], None] = lambda member, arguments: None

    def install(self, stack: ExitStack) -> None:
        for member in self._layout.members:
            before = partial(self._before, member)
            stack.enter_context(member.module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(member.module.register_forward_hook(partial(self._after, member)))

    def note_origin(self, layer: int | None, tensor: str, member: Member, what: str) -> None:
        """For a tensor that `member`'s own code makes."""
        if label(layer, tensor) not in self._origins:
            name = f"{member.path} ({what})" if what else member.path
            self._origins[label(layer, tensor)] = Origin(name, source_of(member.module), member.path)

    def _before(self, member: Member, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_turn_of(member):
            return None
        if member.layer is not None and member.path == self._layout.layers[member.layer].path:
            self.running.clear()  # a replay that failed may have left some behind
        self.running.append(member)
        values = [*args, *kwargs.values()]
        self.on_enter(member, values)
        keys = judged_arguments(module, args, kwargs)
        tensors = list(keys)
        names = {n: f"{member.name}:{keys[n]}" for n in tensors[1:]}
        if tensors and member.input:
            names = {tensors[0]: member.input, **names}
        for name in names.values():
            if label(member.layer, name) not in self._origins:
                caller = next((m.module for m in self.running if m.path == member.caller), None)
                origin = Origin(f"input of {member.path}", source_of(caller), member.caller)
                self._origins[label(member.layer, name)] = origin
        if not self._offer(member, values, names):
            return None
        return as_call(values, args, kwargs)

    def _after(self, member: Member, module: Any, args: tuple[Any, ...], output: Any) -> Any:
        if not self._is_turn_of(member):
            return None
        while self.running and self.running.pop() is not member:
            pass
        several = type(output) in (tuple, list)
        values = list(output) if several else [output]
        names = {0: member.output} if member.output else {}
        # What attention returns beside its output is its weights, which are large and which most kernels lack.
        for number, value in enumerate(values[1:], 1):
            if isinstance(value, torch.Tensor) and value.ndim <= 3:
                names[number] = f"{member.name}:output{number}"
        for number, name in names.items():
            self.note_origin(member.layer, name, member, f"output {number}" if number else "")
        if not self._offer(member, values, names):
            return None
        return type(output)(values) if several else values[0]

    def _is_turn_of(self, member: Member) -> bool:
        """A module that layers share has a hook for each of them."""
        return member.layer is None or member.layer == self._generation.layer

    def _offer(self, member: Member, values: list[Any], names: dict[int, str]) -> bool:
        """Puts the tap's rows into `values`. Returns whether there were any."""
        tensors = {n: values[n] for n in names if isinstance(values[n], torch.Tensor)}
        if member.layer is None:
            tensors = {n: tensor for n, tensor in tensors.items() if tensor.is_floating_point()}
        if isinstance(member.module, torch.nn.Conv1d):  # its tokens lie along the last axis
            offered = {n: tensor.transpose(1, 2) for n, tensor in tensors.items() if tensor.ndim == 3}
        else:
            offered = _in_order_of_choice(tensors)
        is_norm = "norm" in type(member.module).__name__.lower() and "expert" not in member.name
        results = {
            n: self._generation.offer_any(member.layer, names[n], tensor, is_norm)
            for n, tensor in offered.items()
        }
        if all(results[n] is offered[n] for n in offered):
            for n in offered:
                if offered[n] is not tensors[n]:
                    self._generation.remember(member.layer, names[n], tensors[n])
            return False
        for n, result in results.items():
            values[n] = result.transpose(1, 2) if isinstance(member.module, torch.nn.Conv1d) else result
        return True


def _in_order_of_choice(tensors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The order in which a top-k lists its choices means nothing, so they and their weights are sorted."""
    choices = [
        n for n, t in tensors.items() if t.dtype in (torch.int32, torch.int64) and t.ndim and t.shape[-1] > 1
    ]
    if len(choices) != 1:
        return tensors
    [chosen] = choices
    alike = [n for n, t in tensors.items() if t.is_floating_point() and t.shape == tensors[chosen].shape]
    # An expert may be listed twice, and its weights then settle the order.
    by_weight = tensors[alike[-1] if alike else chosen].argsort(-1)
    indices, by_index = tensors[chosen].gather(-1, by_weight).sort(dim=-1, stable=True)
    order = by_weight.gather(-1, by_index)
    weights = {n: tensors[n].gather(-1, order) for n in alike[-1:]}
    return {**tensors, chosen: indices, **weights}
