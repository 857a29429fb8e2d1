"""RoPE's angles, worked out on the host in float64: the model only multiplies by their cosines and sines."""

from __future__ import annotations

import math

import numpy as np

from bisect_hooks.core.spec import Rope


def frequencies(rope: Rope, length: int) -> np.ndarray:
    """[pair]: radians per position, in a pass over a sequence of `length` tokens."""
    base, beyond = rope.base, length > rope.original_context
    if rope.kind == "dynamic" and beyond:
        stretch = rope.factor * length / rope.original_context - rope.factor + 1
        base *= stretch ** (rope.dims / (rope.dims - 2))
    pairs = np.arange(rope.dims // 2)
    plain = base ** (-2.0 * pairs / rope.dims)
    if rope.kind == "linear":
        return plain / rope.factor
    if rope.kind == "longrope":
        return plain / np.array(rope.long_factors if beyond else rope.short_factors)
    if rope.kind == "llama3":
        turns = rope.original_context * plain / (2 * math.pi)
        stretched = np.clip((rope.high - turns) / max(rope.high - rope.low, 1e-9), 0, 1)
    elif rope.kind == "yarn":
        first, last = (_pair_that_turns(rope, turns) for turns in (rope.high, rope.low))
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rope.dims - 1)
        stretched = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    else:
        return plain
    return plain * (1 - stretched + stretched / rope.factor)


def _pair_that_turns(rope: Rope, turns: float) -> float:
    return rope.dims * math.log(rope.original_context / (turns * 2 * math.pi)) / (2 * math.log(rope.base))


def angles(rope: Rope, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[..., pair] for `positions` [...]. `lengths` broadcasts to them: each row's sequence length in its pass."""
    distinct, which = np.unique(np.broadcast_to(lengths, positions.shape), return_inverse=True)
    table = np.array([frequencies(rope, int(length)) for length in distinct])
    return positions[..., None] * table[which.reshape(positions.shape)]


def rotation(rope: Rope, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    gain = rope.attention_factor
    return (gain * np.cos(angle)).astype(np.float32), (gain * np.sin(angle)).astype(np.float32)


def halves_from_neighbours(width: int, head_dim: int) -> np.ndarray:
    """[channel]: the order that takes each pair from two neighbouring channels to its head's two halves."""
    return np.arange(width).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
