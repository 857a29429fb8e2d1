"""The decoder's KV cache. A slot is a position, in sliding layers too: the window is the mask's business."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp


class Slots(NamedTuple):
    values: Any  # [batch, slot, channel]
    scales: Any = None  # [batch, slot, kv head], for int8


def empty(batch: int, length: int, kv_heads: int, head_dim: int, dtype: str) -> Slots:
    scales = jnp.zeros((batch, length, kv_heads), jnp.float32) if dtype == "int8" else None
    return Slots(jnp.zeros((batch, length, kv_heads * head_dim), dtype), scales)


def encode(like: Slots, x: Any) -> Slots:
    if like.scales is None:
        return Slots(x.astype(like.values.dtype))
    heads = x.astype(jnp.float32).reshape(*x.shape[:-1], like.scales.shape[-1], -1)
    scales = jnp.abs(heads).max(-1, keepdims=True) / 127
    codes = jnp.rint(heads / jnp.where(scales == 0, 1, scales)).astype(jnp.int8)
    return Slots(codes.reshape(x.shape), scales[..., 0])


def write(slots: Slots, positions: Any, x: Any) -> Slots:
    """`positions` is [batch, row]. Padding, at position -1, is not written."""
    rows = jnp.arange(len(positions))[:, None]
    places = jnp.where(positions < 0, slots.values.shape[1], positions)
    pairs = zip(slots, encode(slots, x))
    return Slots(*(old if old is None else old.at[rows, places].set(new, mode="drop") for old, new in pairs))


def read(slots: Slots) -> Any:
    if slots.scales is None:
        return slots.values
    heads = slots.values.reshape(*slots.scales.shape, -1)
    return (heads * slots.scales[..., None]).reshape(slots.values.shape)
