"""Watches MLX modules. They have no hooks, and Python looks `__call__` up on the class, so the class is swapped."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import mlx.core as mx
import numpy as np

from bisect_hooks.core.formats import widen
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Rows
from bisect_hooks.engines.mlx.arrays import side_by_side
from bisect_hooks.engines.mlx.cache import by_position
from bisect_hooks.modules.places import Place
from bisect_hooks.modules.state import is_cache

Offer = Callable[[int | None, str, np.ndarray, Any], Rows | None]


def split(place: Place, spec: Spec | None, array: Any, axis: int) -> list[Any]:
    """The part of `array` for each of the module's tensors; none if they cannot be told apart."""
    shares = [spec.heads, spec.kv_heads, spec.kv_heads] if spec and place.role == "qkv" else [1]
    shares = [1, 1] if place.role == "gate_up" else shares
    unit, left = divmod(array.shape[axis], sum(shares))
    if left or len(shares) != len(place.tensors):
        return []
    return mx.split(array, (unit * np.cumsum(shares[:-1])).tolist(), axis) if shares[1:] else [array]


class Watcher:
    """Offers the tensors of one sequence, and counts its positions through the passes."""

    def __init__(self, spec: Spec | None, offer: Offer, every_module: bool) -> None:
        self._spec, self._offer, self._every_module = spec, offer, every_module
        self.caches: dict[int, Any] = {}  # by layer: the one that it was given
        self.writers: set[int] = set()  # the layers that write keys to theirs
        self._offered: set[tuple[int | None, str]] = set()  # in this pass
        self._widths: dict[tuple[int | None, str], int] = {}
        self._positions = np.zeros(0, np.int64)
        self._layer: int | None = None
        self._rotations = 0
        self._flat: list[Any] = []  # this layer's tensors so far, each [position, channel]

    @contextmanager
    def watching(self, modules: Mapping[str, Any], places: Sequence[Place]) -> Iterator[None]:
        by_module: dict[int, list[Place]] = {}
        for place in (Place(None, "model", ""), *places):
            if place.role not in ("experts", "embed", "embed.positions", "logits"):
                by_module.setdefault(id(modules[place.path]), []).append(place)
        classes = [(modules[own[0].path], type(modules[own[0].path])) for own in by_module.values()]
        try:
            for module, plain in classes:
                object.__setattr__(module, "__class__", self._subclass(plain, by_module[id(module)]))
            yield
        finally:
            for module, plain in classes:
                object.__setattr__(module, "__class__", plain)

    def _subclass(self, plain: Any, places: Sequence[Place]) -> type:
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            # Layers may share a module, such as their RoPE.
            place = next((place for place in places if place.layer == self._layer), places[0])
            given = self._before(place, next(iter([*args, *kwargs.values()]), None))
            if args:
                args = (given, *args[1:])
            elif kwargs:
                kwargs[next(iter(kwargs))] = given
            with self._in_layer([*args, *kwargs.values()]) if place.role == "out" else nullcontext():
                output = plain.__call__(module, *args, **kwargs)
            if isinstance(output, tuple) and output:
                return (self._after(place, given, output[0]), *output[1:])
            return self._after(place, given, output)

        return type(plain.__name__, (plain,), {"__call__": call})

    @contextmanager
    def _in_layer(self, arguments: Sequence[Any]) -> Iterator[None]:
        """Notes the layer's cache, and what is written to it."""
        layer, cache = self._layer, next(filter(is_cache, arguments), None)
        if layer is not None and cache is not None:
            self.caches[layer] = cache
        if layer is None or (keeper := by_position(cache)) is None:
            yield
            return

        def update(keys: Any, values: Any) -> Any:
            self.writers.add(layer)
            if self._every_module and keys.ndim == 4 and keys.shape[2] == len(self._positions):
                keys = self._pass(layer, "k_cache:input", keys, heads_first=True)
                values = self._pass(layer, "v_cache:input", values, heads_first=True)
            return type(keeper).update_and_fetch(keeper, keys, values)

        keeper.update_and_fetch = update
        try:
            yield
        finally:
            del keeper.update_and_fetch

    def _before(self, place: Place, given: Any) -> Any:
        if place.role == "model":
            start = self._positions[-1] + 1 if len(self._positions) else 0
            self._positions = np.arange(start, start + given.shape[1])
            self._offered.clear()
        elif place.role == "out":
            self._layer, self._rotations, self._flat = place.layer, 0, []
            if place.layer == 0:
                return self._pass(None, "embed", given)
        elif place.input and isinstance(given, mx.array):
            return self._pass(place.layer, place.input, given, self._heads_first(given, given))
        return given

    def _after(self, place: Place, given: Any, output: Any) -> Any:
        if place.role == "model" or not isinstance(output, mx.array):
            return output
        if place.role == "rope":
            return self._rotated(place.layer, output)
        if len(place.tensors) == 1:
            return self._pass(place.layer, place.tensors[0], output, self._heads_first(given, output))
        parts = split(place, self._spec, output, -1)
        passed = [self._pass(place.layer, name, part) for name, part in zip(place.tensors, parts)]
        return output if all(new is old for new, old in zip(passed, parts)) else mx.concatenate(passed, -1)

    def _rotated(self, layer: int | None, output: Any) -> Any:
        """Queries and keys are told apart by their heads, or else by coming in that order."""
        spec, self._rotations = self._spec, self._rotations + 1
        if spec is None or output.ndim != 4 or output.shape[3] != spec.head_dim or self._rotations > 2:
            return output
        query = self._rotations == 1 if spec.heads == spec.kv_heads else output.shape[1] == spec.heads
        return self._pass(layer, "q_rope" if query else "k_rope", output, heads_first=True)

    def _heads_first(self, given: Any, output: Any) -> bool:
        count = len(self._positions)
        if output.ndim != 4 or output.shape[2] != count:
            return False
        if output.shape[1] != count or not isinstance(given, mx.array):
            return True
        # As many heads as tokens: the tokens come first if the input is a projection's output, merely reshaped.
        rows = given.reshape(count, -1)
        return not any(mx.array_equal(flat, rows, equal_nan=True) for flat in self._flat)

    def _pass(self, layer: int | None, tensor: str, array: Any, heads_first: bool = False) -> Any:
        """Offer `array`, and return it with any rows that the tap gives back."""
        count = len(self._positions)
        if not isinstance(array, mx.array) or not mx.issubdtype(array.dtype, mx.floating):
            return array
        if not heads_first and array.shape[:2] != (1, count) and array.shape[:-1] != (count,):
            return array
        if (layer, tensor) in self._offered or not array.size:  # of several calls, the first is watched
            return array
        self._offered.add((layer, tensor))
        flat = side_by_side(array) if heads_first else array.reshape(count, -1)
        if self._widths.setdefault((layer, tensor), flat.shape[1]) != flat.shape[1]:
            return array  # the module has another use in this pass, as an absorbed projection has
        rows = self._offer(layer, tensor, self._positions, flat)
        if rows is not None:
            given = mx.array(widen(rows.values)).astype(flat.dtype)
            flat[mx.array(rows.positions - self._positions[0])] = given
            heads = flat.reshape(1, count, -1, array.shape[-1]).transpose(0, 2, 1, 3)
            array = heads if heads_first else flat.reshape(array.shape)
        self._flat.append(flat)
        return array
