"""A layer's cache: by position (plain, rotating or quantised), and the state that it carries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from bisect_hooks.core.names import CACHES
from bisect_hooks.engines.mlx.arrays import dequantize, side_by_side

# By the exact class: a subclass may lay its slots out in another way.
_READABLE = ("KVCache", "QuantizedKVCache", "RotatingKVCache")


def is_readable(cache: Any) -> bool:
    return type(cache).__name__ in _READABLE


def parts_of(cache: Any) -> Sequence[Any]:
    """A layer may have several caches in one."""
    return getattr(cache, "caches", [cache])


def by_position(cache: Any) -> Any:
    """The layer's first cache of keys and values, or None."""
    return next((part for part in parts_of(cache) if hasattr(part, "update_and_fetch")), None)


def holds_state(cache: Any) -> bool:
    return isinstance(getattr(cache, "cache", None), list)


def read_state(cache: Any, layer: Any) -> Iterator[tuple[str, Any]]:
    """Our name, and one row. A convolution's state is told by its weight, and lies channel by channel."""
    kernels = [weight.shape for _, weight in tree_flatten(layer.parameters()) if weight.ndim == 3]
    windows = {(taps - 1, channels) for channels, taps, _ in kernels}
    found: dict[str, list[Any]] = {}
    for array in (array for part in parts_of(cache) if holds_state(part) for array in part.cache):
        if isinstance(array, mx.array) and mx.issubdtype(array.dtype, mx.floating) and array.size:
            is_window = array.shape[1:] in windows and "recurrent_state" not in found
            name = "conv_state" if is_window else "recurrent_state"
            found.setdefault(name, []).append((array[0].T if is_window else array).reshape(1, -1))
    yield from ((name, mx.concatenate(rows, axis=1)) for name, rows in found.items())


def read_cache(cache: Any) -> Iterator[tuple[str, np.ndarray, Any, str | None]]:
    """For keys and for values: our name, positions [row], values [row, channel], and any quantised format."""
    if not is_readable(cache) or cache.keys is None:
        return
    for name, stored in zip(CACHES, (cache.keys, cache.values)):
        positions, format = np.arange(cache.offset), None
        if hasattr(cache, "bits"):
            stored, format = dequantize(cache, *(part[..., : cache.offset, :] for part in stored))
        elif hasattr(cache, "max_size"):
            slots, positions = _ring(cache, stored.shape[2])
            stored = mx.take(stored, mx.array(slots), axis=2)
        yield name, positions, side_by_side(stored[..., : len(positions), :]), format


def _ring(cache: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Slots in order of time, and their positions. The first `keep` stay, and the rest turn at `_idx`."""
    if cache.offset <= size:
        return np.arange(cache.offset), np.arange(cache.offset)
    kept = np.arange(cache.keep)
    slots = np.concatenate([kept, np.arange(cache._idx, size), np.arange(cache.keep, cache._idx)])
    return slots, np.concatenate([kept, np.arange(cache.offset - size + cache.keep, cache.offset)])
