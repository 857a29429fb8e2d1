"""Both sides lose their values. Then neither differs from the other, and yet there is a place to name."""

from __future__ import annotations

import numpy as np

from bisect_cli.judge.faults import Fault
from bisect_cli.judge.recorded import Pair, Recorded
from bisect_cli.judge.results import Finding
from bisect_hooks.core.names import CACHES


def lost_on_both(sides: Pair) -> Fault | None:
    """The first tensor that is not finite, if both sides' logits come to have no distribution."""
    if not (_lost_steps(sides.a) and _lost_steps(sides.b)):
        return None
    return min(
        filter(None, map(_first_lost, (sides.a, sides.b))), key=lambda fault: fault.order, default=None
    )


def _lost_steps(side: Recorded) -> list[int]:
    """Minus infinity in some logits is only a mask."""
    return [step for step, row in side.choices.logits.items() if not np.isfinite(row.max())]


def _first_lost(side: Recorded) -> Fault | None:
    sites: list[tuple[int | None, str]] = [(None, "embed")]
    sites += [(layer, tensor) for layer in side.trace.layers() for tensor in side.tensors(layer)]
    sites += [(None, "final_norm"), (None, "logits")]
    first, last_step = None, min(_lost_steps(side))
    for layer, tensor in sites:
        table = None if tensor in CACHES else side.table(layer, tensor)
        if table is None:
            continue
        finite = np.isfinite(table.values.max(1)) if tensor == "logits" else np.isfinite(table.values).all(1)
        rows = np.flatnonzero(~finite & (table.steps <= last_step))
        if len(rows):
            step = int(table.steps[rows[0]])
            first = Finding(
                stage="decode" if step else "prefill",
                request=side.line.number,
                step=step,
                layer=layer,
                tensor=tensor,
                position=int(table.positions[rows[0]]),
                side="both",
                method="exact",
                rows=len(rows),
            )
            last_step = step - 1  # a later tensor comes first only in an earlier step
    return Fault(first) if first else None
