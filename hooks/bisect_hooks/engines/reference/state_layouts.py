"""Reads a carried state that another library lays out in its own way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bisect_hooks.engines.reference.side import Given

NEAR = 0.5  # a state in the wrong order is 1.4 away
Shapes = tuple[tuple[int, ...], ...]


class StateLayouts:
    def __init__(self) -> None:
        self._known: dict[tuple[str, Shapes, int], np.ndarray] = {}

    def as_ours(
        self, name: str, given: Given, own: np.ndarray, shapes: Sequence[Sequence[int]]
    ) -> Given | None:
        """The side's row in the order of the reference's `own`, whose parts have these shapes.

        None while no layout fits. The reference then keeps its own state, and the next output has to tell.
        """
        key = name, tuple(map(tuple, shapes)), given.values.shape[1]
        if key not in self._known:
            orders = [order for order in _orders(key[1]) if len(order) == key[2]]
            gaps = [np.linalg.norm(own[0, order] - given.values[0]) for order in orders]
            if not gaps or not min(gaps) < NEAR * np.linalg.norm(given.values[0]):
                return None
            self._known[key] = orders[int(np.argmin(gaps))]
        values = own.copy()
        values[:, self._known[key]] = given.values
        return replace(given, values=values)


def _orders(shapes: Shapes) -> Iterator[np.ndarray]:
    """Axes in any order; and a convolution's state without its oldest input, which nothing reads again."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = [np.arange(end - math.prod(shape), end).reshape(shape) for shape, end in zip(shapes, ends)]
    for first in (0, 1):
        for axes in itertools.permutations(range(parts[0].ndim)):
            if all(part.ndim == len(axes) for part in parts):
                yield np.concatenate([part[..., first:].transpose(axes).ravel() for part in parts])
