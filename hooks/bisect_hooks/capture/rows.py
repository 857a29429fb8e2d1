"""From the pieces of one tensor to each sequence's rows, by position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bisect_hooks.capture.pieces import Piece
from bisect_hooks.core.formats import STORED, roundoff, widen

RECOMPUTED = 8  # in u: a few roundings
Part = tuple[int, np.ndarray, np.ndarray]  # sequence, positions [row], values [row, channel]


class Misfit(Exception):
    """The message ends a sentence that begins with the tensor's name."""


def rows_of(
    found: Sequence[Piece], lengths: Sequence[int], usual: np.ndarray | None, cache: bool
) -> list[Part]:
    """`lengths` are the sequences' so far. `usual` are the positions of the step's rows, if the user gave them."""
    chunks: dict[bytes, list[Piece]] = {}
    for piece in found:
        chunks.setdefault(b"" if piece.positions is None else piece.positions.tobytes(), []).append(piece)
    parts = []
    for _, chunk in sorted(chunks.items()):
        values, given = _by_sequence(_joined(chunk), len(lengths)), chunk[0].positions
        if given is None and usual is not None and not cache and usual.shape[-1:] == values.shape[1:2]:
            given = usual
        for sequence, places in enumerate(_positions(values.shape[1], lengths, given, cache)):
            if len(kept := np.flatnonzero(places >= 0)):
                whole = len(kept) == len(places)
                parts.append((sequence, places[kept], values[sequence] if whole else values[sequence, kept]))
    return parts


def _joined(found: Sequence[Piece]) -> np.ndarray:
    """Equal copies count once: `remat` runs a tap twice, and `shard_map` once on each device."""
    blocks: dict[tuple[tuple[int, int], ...], np.ndarray] = {}
    for piece in found:
        known = blocks.setdefault(piece.blocks, piece.values)
        if known is not piece.values and not _same(known, piece.values):
            raise Misfit(
                "had several values in one step. Tell them apart with tap's layer=, positions= (chunks) "
                "or sharded= (in shard_map)"
            )
    first = found[0]
    if len(blocks) != math.prod(count for _, count in first.blocks):
        raise Misfit("has shards in other processes. Tap it where it is gathered")
    if len(blocks) == 1:
        return first.values
    lead = first.values.ndim - len(first.blocks)
    if lead < 0:
        raise Misfit("has fewer axes than sharded= names")
    sizes = first.values.shape[lead:]
    shape = [size * count for size, (_, count) in zip(sizes, first.blocks)]
    whole = np.empty((*first.values.shape[:lead], *shape), first.values.dtype)
    for place, values in blocks.items():
        spans: list[Any] = [slice(n * size, (n + 1) * size) for size, (n, _) in zip(sizes, place)]
        whole[(..., *spans)] = values
    return whole


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    """A recomputed value may have been fused, and so rounded, in another way."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if np.array_equal(first, second, equal_nan=True):
        return True
    with np.errstate(all="ignore"):
        gap, size = (np.linalg.norm(x) for x in (widen(first) - widen(second), widen(first)))
    return bool(gap <= RECOMPUTED * roundoff(STORED[first.dtype]) * size)


def _by_sequence(values: np.ndarray, batch: int) -> np.ndarray:
    """As [sequence, row, channel]."""
    shape = values.shape
    if values.ndim == 1:
        values = values[None]
    if values.ndim == 2:
        values = values[None] if batch == 1 else values[:, None]
    if values.ndim < 3 or len(values) != batch or not values.size:
        raise Misfit(f"has the shape {shape}. Give it as [batch, position, ...], with a batch of {batch}")
    return values.reshape(*values.shape[:2], -1)


def _positions(rows: int, lengths: Sequence[int], given: np.ndarray | None, cache: bool) -> np.ndarray:
    """[sequence, row], with -1 for a row that is no token's."""
    ends = np.array(lengths)[:, None]
    if given is not None:
        if given.size not in (rows, rows * len(lengths)):
            raise Misfit(f"has {rows} rows, but positions of the shape {given.shape}. Give one for each row")
        given = np.broadcast_to(given.reshape(-1, rows), (len(lengths), rows))
        return np.where(given < ends, given, -1)
    if cache and rows >= ends.max():
        return np.where(np.arange(rows) < ends, np.arange(rows), -1)
    if not cache and (rows == 1 or set(lengths) == {rows}):
        return ends - rows + np.arange(rows)
    raise Misfit(
        f"has {rows} rows where the sequence has {lengths[0]} tokens. Give it as [batch, position, ...], "
        "and with positions= if it is padded, a chunk or a ring"
    )
