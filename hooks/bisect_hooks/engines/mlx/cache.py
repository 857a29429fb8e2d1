"""A layer's cache by position: plain, rotating or quantised."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from bisect_hooks.core.names import CACHES
from bisect_hooks.engines.mlx.arrays import dequantize, side_by_side

# By the exact class: a subclass may lay its slots out in another way.
_READABLE = ("KVCache", "QuantizedKVCache", "RotatingKVCache")


def is_readable(cache: Any) -> bool:
    return type(cache).__name__ in _READABLE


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
