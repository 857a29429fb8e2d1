"""The rows of a speculative pass, dealt out to the steps that would have run each position alone."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_hooks.core.names import BY_POSITION


def rows_by_step(tensor: str, positions: np.ndarray, last: int, steps: range) -> Iterator[tuple[int, slice]]:
    """Each step that has rows, and which they are. `last` is the prompt's last position."""
    start = 0
    for step in steps:
        stop = int(positions.searchsorted(last + step, "right"))
        if stop > start:
            yield step, slice(start, stop)
        if tensor not in BY_POSITION:  # each step sees the whole cache, up to its own position
            start = stop
