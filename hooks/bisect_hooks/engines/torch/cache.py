"""Reads the real KV cache by position, whatever its class.

It is read in the order that its class promises: slots fill from the first, and a full sliding cache holds the
latest positions. One that rolls too early therefore shows wrong entries.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from bisect_hooks.core.names import CACHES, INDEXER_CACHE
from bisect_hooks.core.types import Watch
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Layout


def cache_of_pass(kwargs: Mapping[str, Any], output: Mapping[str, Any]) -> Any:
    """The cache that the model returned, else the one that it was given, else None."""
    found = (place.get(name) for place in (output, kwargs) for name in ("past_key_values", "cache"))
    return next((cache for cache in found if cache is not None), None)


def offer_cache(generation: Generation, cache: Any, layout: Layout, watch: Watch) -> None:
    batch, end = len(generation.request.sequences), generation.end
    for number, layer in enumerate(layout.layers):
        # The first static caches lived in the attention modules.
        own = getattr(layer.attention.module, "past_key_value", None) if layer.attention else None
        if layout.members and number not in generation.cache_index:
            continue  # it wrote no keys: it is recurrent, or reads another layer's
        index = generation.cache_index.get(number, number)
        for name, slots in zip(CACHES, keys_and_values(cache if own is None else own, index)):
            readable = isinstance(slots, torch.Tensor) and slots.ndim == 4 and len(slots) >= batch
            if readable and watch.wants(number, name):
                held = min(slots.shape[2], end)
                entries = slots[:, :, :held].transpose(1, 2)
                generation.offer_columns(number, name, entries, end - held, _quantized_format(cache, index))
        if (number, f"{INDEXER_CACHE}:input") in generation.offered and not generation.padded:
            keys = getattr(cache.layers[index], "compressed_states", {}).get("indexer")
            if keys is not None and keys.shape[1] >= end:
                generation.offer_columns(number, INDEXER_CACHE, keys[:, :end], 0)


def _quantized_format(cache: Any, layer: int) -> str | None:
    """Its groups need not lie along a row, so we claim no finer a step than the whole row's."""
    owner = _at(cache.layers, layer) if hasattr(cache, "layers") else cache
    if hasattr(owner, "fp8_dtype"):
        return "float8_e4m3"
    bits = getattr(owner, "nbits", None)
    return None if bits is None else f"int{bits}/row"


def keys_and_values(cache: Any, layer: int) -> Iterable[Any]:
    """Each [sequence, head, slot, channel], where the layer has them."""
    cache = getattr(cache, "self_attention_cache", cache)
    if isinstance(cache, tuple | list):
        return _at(cache, layer) if isinstance(_at(cache, layer), tuple | list) else ()
    if hasattr(cache, "layers"):
        entry = _at(cache.layers, layer)
        return [
            _whole(entry, getattr(entry, f"_quantized_{part}", None), getattr(entry, part, None))
            for part in ("keys", "values")
        ]
    return [
        _whole(
            cache, _at(getattr(cache, f"_quantized_{part}", ()), layer), _at(getattr(cache, part, ()), layer)
        )
        for part in ("key_cache", "value_cache")
    ]


def _at(entries: Any, layer: int) -> Any:
    if isinstance(entries, torch.Tensor) and entries.ndim == 4:  # a cache that serves one layer
        return entries
    return entries[layer] if layer < len(entries) else None


def _whole(owner: Any, quantized: Any, recent: Any) -> Any:
    """A quantised cache keeps its latest entries apart, unquantised."""
    if quantized is None:
        return recent
    older = owner._dequantize(quantized)
    return torch.cat([older, recent], dim=2) if recent.ndim == 4 else older
