"""The KV cache by position. A layer has two: the padded prompt's, and a ring for new tokens."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from bisect_hooks.engines.maxtext.architecture import GEMMA
from bisect_hooks.engines.maxtext.layout import Layout, Path

_KINDS = {"k_cache": "key", "v_cache": "value"}
_INSIDE = ("self_attention", "KVCache_0")
_FEWEST_ROWS = 128
# Older releases store a row's largest value as its scale, and divide by these constants when they read it.
_PEAKS = {"int8": "MAX_INT8", "int4": "MAX_INT4", "float8_e4m3fn": "E4M3_MAX"}


def bucket(rows: int, most: int) -> int:
    """Every number of rows is compiled anew, so few are used."""
    return min(max(1 << (rows - 1).bit_length(), _FEWEST_ROWS), most)


class CacheReader:
    def __init__(self, engine: Any, layout: Layout) -> None:
        self._engine, self._layout, config = engine, layout, layout.config
        self._prefill_size = config.max_prefill_predict_length
        self._ring_size = config.max_target_length - self._prefill_size
        self._ragged = config.use_ragged_attention and layout.spec.family != GEMMA
        self._select = jax.jit(self._select_all, static_argnums=(3, 4))

    def read(
        self, cache: Mapping[str, Any], slot: int, prompt: int, new: int
    ) -> Iterator[tuple[int, str, np.ndarray, np.ndarray]]:
        """Layer, tensor, positions and rows: all that counts as held for the sequence in this batch slot."""
        sizes = bucket(prompt, self._prefill_size), bucket(new, self._ring_size)
        found = jax.device_get(self._select(cache, slot, new, *sizes))
        used = np.r_[:prompt, sizes[0] : sizes[0] + new]
        for layer in range(len(self._layout.spec.layers)):
            path, index = self._layout.place(layer)
            if path in found:
                own = {
                    name: values if index is None else values[index] for name, values in found[path].items()
                }
                positions = np.flatnonzero(own["held"][used])
                for tensor in _KINDS:
                    yield layer, tensor, positions, own[tensor][used[positions]]

    def _select_all(
        self, cache: Any, slot: Any, new: Any, prompt_rows: int, ring_rows: int
    ) -> dict[Path, Any]:
        """On the device, so that padding and the other slots stay there."""
        leaves, axes = flatten_dict(cache), flatten_dict(self._engine.kv_cache_annotations_named)
        found = {}
        for path, index in dict(map(self._layout.place, range(len(self._layout.spec.layers)))).items():
            own = {key[-1]: leaf for key, leaf in leaves.items() if key[:-1] == path + _INSIDE}
            if "cached_ar_key" in own:
                named = {name: axes[(*path, *_INSIDE, name)] for name in own}
                select = functools.partial(self._select_one, named, slot, new, prompt_rows, ring_rows)
                found[path] = select(own) if index is None else jax.vmap(select)(own)
        return found

    def _select_one(
        self, axes: Mapping[str, Any], slot: Any, new: Any, prompt_rows: int, ring_rows: int, cache: Any
    ) -> dict[str, Any]:
        # The ring's index is shared by the whole batch, and a new request starts wherever it stands.
        start = 0 if self._ragged else cache["cache_ar_index"][0] - new
        slots = {"prefill": jnp.arange(prompt_rows), "ar": (start + jnp.arange(ring_rows)) % self._ring_size}

        def rows(part: str, kind: str) -> Any:
            name = f"cached_{part}_{kind}"
            values = _by_slot(cache[name], axes[name], slot)[slots[part]]
            if f"{name}_scale" in cache:
                scale = _by_slot(cache[f"{name}_scale"], axes[f"{name}_scale"], slot)[slots[part]]
                values = _dequantised(values, scale)
            return values.reshape(len(values), -1)

        held = [cache[f"cache_{part}_segment_id"][slot, slots[part]] != 0 for part in slots]
        return {
            "held": jnp.concatenate([held[0], held[1] | self._ragged]),
            **{
                tensor: jnp.concatenate([rows(part, kind) for part in slots])
                for tensor, kind in _KINDS.items()
            },
        }


def _by_slot(values: Any, axes: tuple[str | None, ...], slot: Any) -> Any:
    """[slot, head, channel] of one sequence. The order of the axes is a setting, and they have names."""
    named = [axis.replace("scale_", "") for axis in axes if axis and axis.startswith("cache_")]
    order = [named.index(f"cache_{axis}") for axis in ("batch", "sequence", "heads", "kv")]
    return values.transpose(order)[slot]


def _dequantised(values: Any, scale: Any) -> Any:
    from maxtext.inference import kvcache

    step = scale / getattr(kvcache, _PEAKS[values.dtype.name], 1)
    return values.astype(jnp.float32) * step.astype(jnp.float32)
