"""A speculative pass, recorded as the steps that would have run each accepted position alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bisect_hooks.core.names import BY_POSITION
from bisect_hooks.core.types import Rows


def by_step(rows: Rows, last: int, steps: range) -> Iterator[Rows]:
    """`last` is the prompt's last position. Rows past `steps` were rejected, and are dropped."""
    start = 0
    for step in steps:
        stop = int(rows.positions.searchsorted(last + step, "right"))
        if stop > start:
            site = rows.site._replace(step=step)
            yield replace(
                rows, site=site, positions=rows.positions[start:stop], values=rows.values[start:stop]
            )
        start = 0 if rows.site.tensor in BY_POSITION else stop  # each step sees the cache up to its position
