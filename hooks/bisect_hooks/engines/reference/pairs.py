"""Queries and keys whose RoPE pairs are neighbours, as converters for llama.cpp and others arrange them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bisect_hooks.core.distance import norms
from bisect_hooks.engines.reference.side import Given

PAIRED = ("q", "k", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache:input")
_CLEARLY = 0.5  # of the distance in the side's own order


def in_reference_order(given: Given, expected: np.ndarray, head_dim: int) -> Given:
    """`given` with each head's pairs in its two halves, if that is clearly how they are meant.

    A side that pairs them for RoPE in another way than it stores them is still wrong after RoPE.
    """
    rows, width = given.values.shape
    if head_dim < 4 or head_dim % 2 or width % head_dim:
        return given
    halves = given.values.reshape(rows, -1, head_dim // 2, 2).swapaxes(2, 3).reshape(rows, width)
    # The row that fits best decides: a wrong RoPE spoils most rows in either order.
    before, after = (norms(values - expected).min() for values in (given.values, halves))
    return replace(given, values=halves) if after < _CLEARLY * before else given
