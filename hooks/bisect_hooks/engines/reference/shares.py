"""Cuts a product with a weight on disk into shares, each of which reads one stretch of the weight's file."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import STORED, round_to, widen
from bisect_hooks.core.mapping import MappedFile, release
from bisect_hooks.core.products import Matrix

_BLOCK = 1 << 20  # values that are widened at a time


@dataclass(frozen=True)
class Share:
    rows: np.ndarray  # [row, in]
    matrix: Matrix  # [out, in]


def cut(whole: Share, count: int) -> list[Share]:
    rows, matrix, shares = whole.rows, whole.matrix, []
    outputs, inputs = matrix.shape
    for number in range(count):
        if _is_cut_by_output(matrix):
            start, stop = outputs * number // count, outputs * (number + 1) // count
            offset = matrix.offset + start * matrix.strides[0]
            shares.append(Share(rows, replace(matrix, offset=offset, shape=(stop - start, inputs))))
        else:
            start, stop = inputs * number // count, inputs * (number + 1) // count
            offset = matrix.offset + start * matrix.strides[1]
            part = replace(matrix, offset=offset, shape=(outputs, stop - start))
            shares.append(Share(rows[:, start:stop], part))
    return shares


def joined(whole: Share, products: Iterable[np.ndarray]) -> np.ndarray:
    """The whole product, from those of its shares."""
    if _is_cut_by_output(whole.matrix):
        return np.concatenate(list(products), axis=1)
    return np.asarray(sum(products))


def _is_cut_by_output(matrix: Matrix) -> bool:
    """Whether the values for one output lie together in the file. Some checkpoints hold a weight transposed."""
    return matrix.strides[0] >= matrix.strides[1]


class Multiplier:
    """Computes shares from this host's copy of the checkpoint."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        self._mapped: dict[str, MappedFile] = {}

    def product(self, share: Share) -> np.ndarray:
        outputs, inputs = share.matrix.shape
        blocks = cut(share, outputs * inputs // _BLOCK + 1)
        with np.errstate(all="ignore"):
            return joined(share, map(self._product_of_block, blocks))

    def _product_of_block(self, block: Share) -> np.ndarray:
        stored = values = self._view(block.matrix)
        for format in block.matrix.roundings:
            values = round_to(values, format)
        product = block.rows @ widen(values).T
        release(stored)
        return product

    def _view(self, matrix: Matrix) -> np.ndarray:
        # It comes over the network. numpy checks its bounds, but would take a file's bytes for pointers to objects.
        if matrix.dtype not in map(str, STORED):
            raise Refusal("Rank 0 asked for a weight that holds no floats. Start every rank again.")
        if matrix.file not in self._mapped:
            with open(self._checkpoint / Path(matrix.file).name, "rb") as file:
                self._mapped[matrix.file] = MappedFile(file)
        data = self._mapped[matrix.file].data
        return np.ndarray(matrix.shape, matrix.dtype, data, matrix.offset, matrix.strides)
