"""Module hooks that pass each tensor to the generation under way, and come off again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bisect_hooks.core.types import Description
from bisect_hooks.engines.torch.arrays import has_heads_first
from bisect_hooks.engines.torch.attention import AttentionWatcher
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import HookPoint, Layout
from bisect_hooks.engines.torch.members import MemberWatcher
from bisect_hooks.engines.torch.rope import RopeWatcher
from bisect_hooks.engines.torch.state import substituted

Wants = Callable[[int | None, str], bool]


def install(
    stack: ExitStack, layout: Layout, description: Description, generation: Generation, wants: Wants
) -> AttentionWatcher | None:
    """These hooks come after any of a patch's, so they see what really flows on."""
    spec = description.spec
    assert spec is not None
    for number, layer in enumerate(layout.layers if layout.members else ()):
        enter = partial(_enter_layer, generation, number)
        stack.enter_context(layer.module.register_forward_pre_hook(enter, with_kwargs=True))
    for point in layout.points:
        module = point.module
        if not any(wants(point.layer, name) for name in point.tensors):
            continue
        if point.at == "output":
            stack.enter_context(module.register_forward_hook(partial(_after, generation, point)))
        elif point.at == "input":
            hook = partial(_before, generation, point)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        elif point.at == "linear":
            forward = partial(_watch_linear, generation, point, module.forward)
            stack.enter_context(substituted(vars(module), "forward", forward))
    if layout.rotates:
        rotating = [n for n in range(len(layout.layers)) if wants(n, "q_rope") or wants(n, "k_rope")]
        RopeWatcher(generation, spec.head_dim).install(stack, layout, rotating)
    if not layout.members:
        return None
    members = MemberWatcher(generation, layout, description.origins)
    members.install(stack)
    attention = AttentionWatcher(generation, members, layout, spec.kv_heads * spec.head_dim)
    attention.install(stack)
    for layer in layout.layers:
        stack.enter_context(layer.module.register_forward_hook(partial(_leave_layer, generation)))
    return attention


def _enter_layer(
    generation: Generation, layer: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    generation.enter_layer(layer, args[0] if args else kwargs.get("hidden_states"))


def _leave_layer(generation: Generation, *_: Any) -> None:
    generation.layer = None


def _is_turn_of(generation: Generation, point: HookPoint) -> bool:
    """A module that layers share has a hook for each of them."""
    return point.layer is None or generation.layer in (None, point.layer)


def _after(generation: Generation, point: HookPoint, module: Any, args: tuple[Any, ...], output: Any) -> Any:
    if not _is_turn_of(generation, point):
        return None
    tensor = output[0] if isinstance(output, tuple | list) and output else output
    if len(point.tensors) > 1:
        result = _offer_fused(generation, point, tensor)
    else:
        heads_first = bool(args) and has_heads_first(args[0])
        result = generation.offer(point.layer, point.tensors[0], tensor, heads_first)
    if result is tensor:
        return None
    if tensor is output:
        return result
    return [result, *output[1:]] if isinstance(output, list) else (result, *output[1:])


def _offer_fused(generation: Generation, point: HookPoint, tensor: torch.Tensor) -> torch.Tensor:
    unit, left = divmod(tensor.shape[-1], sum(point.shares))
    if left:
        return tensor
    parts = tensor.split([unit * share for share in point.shares], dim=-1)
    results = [generation.offer(point.layer, name, part) for name, part in zip(point.tensors, parts)]
    return tensor if all(new is old for new, old in zip(results, parts)) else torch.cat(results, dim=-1)


def _before(
    generation: Generation, point: HookPoint, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not _is_turn_of(generation, point):
        return None
    tensor = args[0] if args else kwargs.get("hidden_states")
    result = generation.offer(point.layer, point.tensors[0], tensor, heads_first=False)
    if result is tensor:
        return None
    return ((result, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": result})


def _watch_linear(
    generation: Generation, point: HookPoint, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _Linears(partial(generation.offer, point.layer, point.tensors[0])):
        return forward(*args, **kwargs)


class _Linears(TorchFunctionMode):
    """Passes on the result of each `F.linear`, which no module hook can reach."""

    def __init__(self, offer: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._offer = offer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return self._offer(result) if function is torch.nn.functional.linear else result
