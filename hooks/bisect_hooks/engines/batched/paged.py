"""The paged cache. Its layout goes by backend and instruction set, so each one is tried against known K and V."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.formats import roundoff
from bisect_hooks.engines.batched.storage import CacheStorage

Halves = tuple[torch.Tensor, torch.Tensor]
_ROUNDINGS = 8  # in u: how far a quantised cache may be from what it was given
_FARTHEST = 0.3  # a wrong layout gives other values, at a distance of 1 or more


def _keys_transposed(halves: Halves) -> Halves:
    blocks, heads, slots, channels = halves[0].shape
    return halves[0].view(blocks, heads, channels, slots).transpose(2, 3), halves[1]


def _one_after_the_other(cache: torch.Tensor) -> Halves:
    blocks, heads, slots, _ = cache.shape
    return cache.view(blocks, heads, 2, slots, -1).unbind(2)


def _heads_first(halves: Halves) -> Halves:
    return halves[0].transpose(1, 2), halves[1].transpose(1, 2)


# Each gives views of the keys and the values as [block, head, slot, channel].
LAYOUTS: dict[str, Callable[[Any], Halves]] = {
    "block, head, transposed K then V": lambda cache: _keys_transposed(_one_after_the_other(cache)),
    "block, head, K then V": _one_after_the_other,
    "block, head, slot, K then V": lambda cache: cache.chunk(2, -1),
    "transposed K then V, block, head, slot": lambda cache: _keys_transposed(cache.unbind(0)),
    "K then V, block, head, slot": lambda cache: cache.unbind(0),
    "K then V, block, slot, head": lambda cache: _heads_first(cache.unbind(0)),
    "block, K then V, slot, head": lambda cache: _heads_first(cache.unbind(1)),
    "K and V apart, each slot a block": lambda cache: (cache[0].unsqueeze(2), cache[1].unsqueeze(2)),
}


@dataclass(frozen=True)
class Pages:
    """Where one sequence is in one layer's cache."""

    cache: torch.Tensor | Halves
    blocks: np.ndarray  # its row of the block table
    block_size: int  # the table's: a kernel may cut each of these blocks into several of its own
    storage: CacheStorage = CacheStorage()

    def read(self, layout: str, positions: np.ndarray) -> Halves:
        """Keys and values as [position, channel]."""
        keys, values = LAYOUTS[layout](self.cache)
        blocks, slots = (
            torch.as_tensor(index, dtype=torch.long, device=keys.device)
            for index in np.divmod(self._slots(positions), keys.shape[2])
        )
        if keys.element_size() == 1:  # not every device can index float8
            keys, values = keys.view(torch.uint8), values.view(torch.uint8)
        keys, values = keys[blocks, :, slots], values[blocks, :, slots]
        return self.storage.decode(keys, 0).flatten(1), self.storage.decode(values, 1).flatten(1)

    def find_layout(self, positions: np.ndarray, written: Halves) -> str | None:
        """The layout that gives back what was just written, as exactly as it is stored. None if there is none."""
        last = self._slots(positions).max()
        for layout, halves in LAYOUTS.items():
            try:
                # The shape first: an index out of range would end a GPU process.
                fits = [self._fits(half.shape, last) for half in halves(self.cache)] == [True, True]
                if fits and all(map(self._is_same, self.read(layout, positions), written)):
                    return layout
            except (RuntimeError, ValueError, IndexError, AttributeError):  # it has not this layout's axes
                continue
        return None

    def _slots(self, positions: np.ndarray) -> np.ndarray:
        blocks = self.blocks[positions // self.block_size].astype(np.int64)
        return blocks * self.block_size + positions % self.block_size

    def _fits(self, shape: torch.Size, last_slot: int) -> bool:
        return len(shape) == 4 and bool(shape[0] * shape[2] > last_slot) and self.block_size % shape[2] == 0

    def _is_same(self, found: torch.Tensor, written: torch.Tensor) -> bool:
        if found.shape != written.shape or not found.is_floating_point():
            return False
        if self.storage.format is None:
            return found.dtype == written.dtype and torch.equal(found, written)
        limit = min(_ROUNDINGS * roundoff(self.storage.format), _FARTHEST)
        return bool((found.float() - written.float()).norm() <= limit * written.float().norm())
