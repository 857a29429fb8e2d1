"""Catches `q_rope` and `k_rope`, which are made between modules.

They are read from the function that rotates both. Where no such function sees whole heads (a partial rotation,
or a patch that rotates in its own way), the keys are read as they enter the cache instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.origins import wrapped_functions
from bisect_hooks.engines.torch.state import substituted

ROTATE = "apply_rotary_pos_emb"


def rotating_namespaces(attention: torch.nn.Module) -> Iterator[dict[str, Any]]:
    """The globals in which an attention's forward, its own or a patch's, finds the rotating function."""
    for module in attention.modules():
        inherited = [vars(kind).get("forward") for kind in type(module).__mro__]
        for forward in (module.forward, *inherited):
            for function in wrapped_functions(forward):
                if callable(function.__globals__.get(ROTATE)):
                    yield function.__globals__


class RopeWatcher:
    def __init__(self, generation: Generation, head_dim: int) -> None:
        self._generation, self._head_dim = generation, head_dim
        self._layer: int | None = None  # whose attention is running
        self._during_layer = ExitStack()
        self._watches_cache = True

    def install(self, stack: ExitStack, layout: Layout, layers: Iterable[int]) -> None:
        self._watches_cache = not layout.members  # else the AttentionWatcher does
        namespaces = {}
        for number in layers:
            if (attention := layout.layers[number].attention) is not None:
                module, enter = attention.module, partial(self._enter, number)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
                namespaces.update({id(names): names for names in rotating_namespaces(module)})
        for names in namespaces.values():
            stack.enter_context(substituted(names, ROTATE, partial(self._rotate, names[ROTATE])))
        stack.enter_context(self._during_layer)

    def _enter(self, layer: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._layer = layer
        if not self._watches_cache:
            return
        for cache in (*args, *kwargs.values()):
            if hasattr(cache, "get_seq_length") and hasattr(cache, "update"):
                update = partial(self._update, cache.update)
                self._during_layer.enter_context(substituted(vars(cache), "update", update))

    def _leave(self, *_: Any) -> None:
        self._layer = None
        self._during_layer.close()

    def _rotate(self, rotate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A patch's function may call the library's, which is watched too: only the outer result flows on.
        layer, self._layer = self._layer, None
        result = rotate(*args, **kwargs)
        self._layer = layer
        if (
            layer is None
            or (layer, "q_rope") in self._generation.offered
            or not self._are_whole_heads(result)
        ):
            return result
        heads_first = kwargs.get("unsqueeze_dim", 1) == 1
        return tuple(
            self._generation.offer(layer, name, part, heads_first)
            for name, part in zip(("q_rope", "k_rope"), result)
        )

    def _are_whole_heads(self, result: Any) -> bool:
        if not isinstance(result, tuple) or len(result) != 2:
            return False
        return all(getattr(part, "ndim", 0) == 4 and part.shape[-1] == self._head_dim for part in result)

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and (self._layer, "k_rope") not in self._generation.offered:
            args = (self._generation.offer(self._layer, "k_rope", args[0]), *args[1:])
        return update(*args, **kwargs)
