"""Rows that are read or computed a block at a time. The logits of a long generation would fill the memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from bisect_hooks.core.lazy_array import LazyArray

BLOCK_ROWS = 64  # 38 MB with a vocabulary of 150,000

Function = TypeVar("Function", bound=Callable[..., np.ndarray])


class RowBlocks(LazyArray):
    """Stands for an array [row, channel], of which it keeps only the block that was used last."""

    def __init__(self, count: int, make: Callable[[slice], np.ndarray]) -> None:
        blocks = blocks_of(count)
        self._block = functools.lru_cache(maxsize=1)(lambda number: make(blocks[number]))
        first = self._block(0)
        super().__init__((count, first.shape[1]), first.dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, int | np.integer):
            number, row = divmod(range(len(self))[index], BLOCK_ROWS)
            return self._block(number)[row]
        if isinstance(index, tuple):
            return self.whole()[index]
        numbers, rows = np.divmod(np.arange(len(self))[index], BLOCK_ROWS)
        found = np.empty((*rows.shape, self.shape[1]), self.dtype)
        for number in np.unique(numbers).tolist():
            found[numbers == number] = self._block(number)[rows[numbers == number]]
        return found

    def whole(self) -> np.ndarray:
        return self[:]


def blocks_of(count: int) -> list[slice]:
    return [slice(start, min(start + BLOCK_ROWS, count)) for start in range(0, count, BLOCK_ROWS)]


def in_blocks(count: int, make: Callable[[slice], np.ndarray]) -> np.ndarray:
    """An array of `count` rows, any slice of which `make` gives. A short one is made at once."""
    return make(slice(0, count)) if count <= BLOCK_ROWS else cast(np.ndarray, RowBlocks(count, make))


def take_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]`, still in blocks if `values` is."""
    if not isinstance(values, RowBlocks):
        return values[rows]
    if np.array_equal(rows, np.arange(len(values))):
        return values
    return in_blocks(len(rows), lambda block: values[rows[block]])


def block_by_block(function: Function) -> Function:
    """For a function that treats each row by itself. Its arguments and its result all have the rows first."""

    @functools.wraps(function)
    def apply(*arrays: np.ndarray) -> np.ndarray:
        if not any(isinstance(array, RowBlocks) for array in arrays):
            return function(*arrays)
        blocks = blocks_of(len(arrays[0]))
        return np.concatenate([function(*(array[block] for array in arrays)) for block in blocks])

    return cast(Function, apply)
