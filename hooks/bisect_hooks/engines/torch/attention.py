"""Catches what an unknown architecture writes to its cache, and what it hands to the attention kernel."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from bisect_hooks.core.names import INDEXER_CACHE, PADDING
from bisect_hooks.engines.torch.arguments import as_call
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Layout, Member
from bisect_hooks.engines.torch.members import MemberWatcher
from bisect_hooks.engines.torch.origins import wrapped_functions
from bisect_hooks.engines.torch.state import substituted
from bisect_hooks.modules.state import carried_state, is_cache

Kernel = Callable[..., Any]  # transformers' interface: (module, query, key, value, attention_mask, ...)
_EAGER, _KERNELS = "eager_attention_forward", "ALL_ATTENTION_FUNCTIONS"


class _Watched(partial):
    """A method of a cache, once we have wrapped it."""


class AttentionWatcher:
    def __init__(
        self, generation: Generation, members: MemberWatcher, layout: Layout, key_width: int
    ) -> None:
        self._generation, self._members = generation, members
        self._layout, self._key_width = layout, key_width
        self._stack = ExitStack()
        self.cache: Any = None
        self._given_cache: dict[int, dict[str, Member]] = {}  # by layer and path
        self._writers: set[str] = set()  # the paths of modules that write by position
        self.around_kernel: Callable[..., Any] = lambda kernel, *args, **kwargs: kernel(*args, **kwargs)

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(self._stack)
        self._members.on_enter = self._enter
        kinds = {type(member.module) for member in self._layout.members}
        functions = (function for kind in kinds for function in wrapped_functions(kind.forward))
        namespaces = {id(function.__globals__): function.__globals__ for function in functions}
        tables = {id(names[_KERNELS]): names[_KERNELS] for names in namespaces.values() if _KERNELS in names}
        for names in namespaces.values():
            if callable(names.get(_EAGER)):
                stack.enter_context(substituted(names, _EAGER, partial(self._attend, names[_EAGER])))
        for table in tables.values():
            own = getattr(table, "_local_mapping", table)
            for name in [name for name in table if name != "eager"]:
                stack.enter_context(substituted(own, name, partial(self._attend, table[name])))

    def offer_states(self) -> None:
        for layer in range(len(self._layout.layers)):
            self.offer_state(layer)

    def offer_state(self, layer: int) -> None:
        for name, slots in carried_state(self.cache, layer).items():
            if keeper := self._given_cache.get(layer, {}).get(self.keeper_of_state(layer)):
                self._members.note_origin(layer, name, keeper, name)
                self._generation.offer_state(layer, name, [slot.array for slot in slots])

    def keeper_of_state(self, layer: int) -> str:
        """The path of the module that carries a layer's state: it is given the cache, but writes no keys."""
        given = self._given_cache.get(layer, {})
        innermost = [path for path in given if not any(other.startswith(f"{path}.") for other in given)]
        paths = [path for path in innermost if path not in self._writers] or innermost
        return ".".join(os.path.commonprefix([path.split(".") for path in paths]))

    def _enter(self, member: Member, arguments: Sequence[Any]) -> None:
        cache = next((value for value in arguments if is_cache(value)), None)
        if cache is None or member.layer is None:
            return
        self.cache = cache = getattr(cache, "self_attention_cache", cache)
        if member.path != self._layout.layers[member.layer].path and getattr(arguments[0], "ndim", 0) == 3:
            self._generation.offer_padding(member.layer, f"{member.name}:{PADDING}", arguments[0])
        self._given_cache.setdefault(member.layer, {})[member.path] = member
        for method, watch in (("update", self._update), ("update_compressed_states", self._update_indexer)):
            if hasattr(cache, method) and not isinstance(getattr(cache, method), _Watched):
                self._stack.enter_context(
                    substituted(vars(cache), method, _Watched(watch, getattr(cache, method)))
                )

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer, generation = self._generation.layer, self._generation
        values = [*args, *kwargs.values()]
        if layer is None or len(values) < 3 or any(getattr(part, "ndim", 0) != 4 for part in values[:2]):
            return update(*args, **kwargs)
        self._writers.add(self._members.running[-1].path)
        generation.cache_index.setdefault(layer, kwargs.get("layer_idx", values[2]))
        whole_heads = values[0].shape[1] * values[0].shape[3] == self._key_width
        if self._layout.rotates and whole_heads and (layer, "k_rope") not in generation.offered:
            values[0] = self._offer("k_rope", values[0])
        values[:2] = self._offer("k_cache:input", values[0]), self._offer("v_cache:input", values[1])
        for cache in ("k_cache", "v_cache"):
            self._members.note_origin(layer, cache, self._members.running[-1], cache)
        args, kwargs = as_call(values, args, kwargs)
        return update(*args, **kwargs)

    def _update_indexer(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Entries that pool several tokens have no position, and are judged by the module that reads them."""
        layer = self._generation.layer
        group_size = kwargs.get("group_size", args[4] if len(args) > 4 else 1)
        by_token = group_size == 1 and not self._generation.padded  # a padded batch's are packed to the left
        if layer is not None and args and by_token and kwargs.get("name", "indexer") == "indexer":
            args = (self._offer(f"{INDEXER_CACHE}:input", args[0]), *args[1:])
            self._members.note_origin(layer, INDEXER_CACHE, self._members.running[-1], INDEXER_CACHE)
        return update(*args, **kwargs)

    def _attend(self, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
        layer, offered = self._generation.layer, self._generation.offered
        if layer is None or len(args) < 4 or not all(isinstance(part, torch.Tensor) for part in args[1:4]):
            return kernel(*args, **kwargs)
        module, query, key, value, *rest = args
        rotated = self._layout.rotates and (layer, "k_rope") in offered and (layer, "q_rope") not in offered
        query = self._offer("q_rope" if rotated else "attn:query", query)
        if (layer, "k_cache:input") not in offered and key.shape[-2] == query.shape[-2]:
            key, value = self._offer("attn:key", key), self._offer("attn:value", value)
        return self.around_kernel(kernel, module, query, key, value, *rest, **kwargs)

    def _offer(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        layer = self._generation.layer
        self._members.note_origin(layer, name, self._members.running[-1], name.replace(":", " "))
        return self._generation.offer(layer, name, tensor)
