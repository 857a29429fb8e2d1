"""Products with a weight that lies on disk. Nearly all that the referees read of a checkpoint, they read for one.

So this is the one place where a run takes a result from its journal, or divides the work among several ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bisect_hooks.core.formats import FLOATS, STORED
from bisect_hooks.core.journal import remembered
from bisect_hooks.core.mapping import origin_of


@dataclass(frozen=True)
class Matrix:
    """Where a weight [out, in] lies in any copy of a checkpoint, and how it is rounded before it is used."""

    file: str  # its name in the checkpoint's folder
    offset: int  # in bytes, as are the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # numpy's name
    roundings: tuple[str, ...]


Multiply = Callable[[np.ndarray, Matrix], np.ndarray]  # from rows [row, in] to [row, out]
_on_ranks: dict[Path, Multiply] = {}  # by the checkpoint's folder


@contextmanager
def dividing(checkpoint: Path, multiply: Multiply) -> Iterator[None]:
    """Within the block, `multiply` makes this process's products with the checkpoint's large weights."""
    _on_ranks[checkpoint] = multiply
    try:
        yield
    finally:
        del _on_ranks[checkpoint]


def weight_product(
    rows: np.ndarray, weight: np.ndarray, roundings: tuple[str, ...], compute: Callable[[], np.ndarray]
) -> np.ndarray:
    """`rows` [..., in] times the transpose of `weight` [out, in], rounded to each of these formats in turn.

    `compute` is the caller's own way to that result.
    """

    def here_or_on_ranks() -> np.ndarray:
        origin = origin_of(weight) if _on_ranks and _can_be_divided(rows, weight, roundings) else None
        if origin is None:
            return compute()
        file, offset = origin
        if file.parent not in _on_ranks:  # such as a side's own weight, which only this host has
            return compute()
        matrix = Matrix(file.name, offset, weight.shape, weight.strides, weight.dtype.name, roundings)
        product = _on_ranks[file.parent](rows.reshape(-1, rows.shape[-1]), matrix)
        return product.reshape(*rows.shape[:-1], len(weight))

    return remembered(here_or_on_ranks, f"product {roundings}", weight, rows)


def _can_be_divided(rows: np.ndarray, weight: np.ndarray, roundings: tuple[str, ...]) -> bool:
    """A quantised format rounds by groups, which a share could cut through."""
    rounds_to_floats = all(format in FLOATS for format in roundings)
    return weight.ndim == 2 and weight.dtype in STORED and rows.dtype == np.float32 and rounds_to_floats
