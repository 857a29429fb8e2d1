"""The paged cache. Its layout goes by backend and instruction set, so each one is tried against known K and V."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

Halves = tuple[torch.Tensor, torch.Tensor]


def _keys_transposed(halves: Halves) -> Halves:
    blocks, heads, slots, channels = halves[0].shape
    return halves[0].view(blocks, heads, channels, slots).transpose(2, 3), halves[1]


def _one_after_the_other(cache: torch.Tensor) -> Halves:
    blocks, heads, slots, _ = cache.shape
    return cache.view(blocks, heads, 2, slots, -1).unbind(2)


def _heads_first(halves: Halves) -> Halves:
    return halves[0].transpose(1, 2), halves[1].transpose(1, 2)


# Each gives views of the keys and the values as [block, head, slot, channel].
LAYOUTS: dict[str, Callable[[torch.Tensor], Halves]] = {
    "block, head, transposed K then V": lambda cache: _keys_transposed(_one_after_the_other(cache)),
    "block, head, K then V": _one_after_the_other,
    "block, head, slot, K then V": lambda cache: cache.chunk(2, -1),
    "transposed K then V, block, head, slot": lambda cache: _keys_transposed(cache.unbind(0)),
    "K then V, block, head, slot": lambda cache: cache.unbind(0),
    "K then V, block, slot, head": lambda cache: _heads_first(cache.unbind(0)),
    "block, K then V, slot, head": lambda cache: _heads_first(cache.unbind(1)),
}


@dataclass(frozen=True)
class Pages:
    """Where one sequence is in one layer's cache."""

    cache: torch.Tensor
    blocks: np.ndarray  # its row of the block table
    block_size: int

    def read(self, layout: str, positions: np.ndarray) -> Halves:
        """Keys and values as [position, channel]."""
        blocks, slots = (
            torch.as_tensor(index, dtype=torch.long, device=self.cache.device)
            for index in (self.blocks[positions // self.block_size], positions % self.block_size)
        )
        keys, values = LAYOUTS[layout](self.cache)
        return keys[blocks, :, slots].flatten(1), values[blocks, :, slots].flatten(1)

    def find_layout(self, positions: np.ndarray, written: Halves) -> str | None:
        """The layout that gives back exactly what was just written. None if there is none."""
        last = self.blocks[positions // self.block_size].max()
        for layout, halves in LAYOUTS.items():
            try:
                shapes = [half.shape for half in halves(self.cache)]
            except (RuntimeError, ValueError, IndexError):  # the cache has not this layout's axes
                continue
            # The shape first: an index out of range would end a GPU process.
            if [len(s) == 4 and s[0] > last and s[2] == self.block_size for s in shapes] != [True, True]:
                continue
            found = self.read(layout, positions)
            if all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(found, written)):
                return layout
        return None
