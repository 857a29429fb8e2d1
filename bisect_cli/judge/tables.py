"""Reads one tensor of one sequence, over many steps, from a trace."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bisect_cli.judge.rows import Table
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.row_blocks import blocks_of, in_blocks
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Site


def read_table(trace: Trace, first: Site, stop: int) -> Table | None:
    """From `first`'s step up to `stop`. None if there are no rows, or they differ in width."""
    found = trace.read_steps(first, stop)
    parts = [rows for _, rows in found if len(rows.positions)]
    if len({rows.values.shape[1] for rows in parts}) != 1:
        return None
    return Table(
        np.concatenate([steps for steps, _ in found]),
        np.concatenate([rows.positions for rows in parts]),
        np.concatenate([rows.values for rows in parts]),
        coarsest(rows.format for rows in parts),
    )


def table_in_blocks(trace: Trace, site: Site, stop: int, width: int | None) -> Table | None:
    """The same from step 0, cut to `width`. Of many steps the values stay in the trace until they are used."""
    blocks = blocks_of(stop)
    if len(blocks) <= 1:
        table = read_table(trace, site._replace(step=0), stop)
        return table and replace(table, values=table.values[:, :width])

    steps_by_part, positions, formats, widths = [], [], [], set()
    for block in blocks:
        for own_steps, rows in trace.read_steps(site._replace(step=block.start), block.stop):
            if len(rows.positions):
                steps_by_part.append(own_steps)
                positions.append(rows.positions)
                formats.append(rows.format)
                widths.add(rows.values.shape[1])
        trace.release()
    if len(widths) != 1:
        return None
    steps = np.concatenate(steps_by_part)

    def values_of(rows: slice) -> np.ndarray:
        first, last = int(steps[rows.start]), int(steps[rows.stop - 1])
        table = read_table(trace, site._replace(step=first), last + 1)
        assert table is not None
        trace.release()
        before = np.searchsorted(steps, first)  # a step may have rows in two blocks
        return table.values[rows.start - before : rows.stop - before, :width]

    return Table(steps, np.concatenate(positions), in_blocks(len(steps), values_of), coarsest(formats))
