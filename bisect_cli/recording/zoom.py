"""After a scan of a long prompt: which more rows are worth recording in full.

Only a row that is recorded in full can convict. If a side is a trace and lacks such rows, the report gives
the `record` command that gets them, and a jump in B that stays unjudged leaves no verdict.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.scan import drift_by_layer, onset, outliers
from bisect_hooks.core.names import CACHE_OF

ROUNDS = 3  # one for the scan, and two that each divide a gap by ROWS
ROWS = 64


def rows_worth_a_look(pairs: Sequence[Pair], evidence: Evidence, first_round: bool) -> set[int]:
    """Where the sketches jump, and the gap before the first faulty row, in which the fault may begin."""
    rows: set[int] = set()
    first = next(iter(evidence.faults.ordered()), None)
    for sides in pairs:
        checked = sides.b.trace.manifest.watch.positions
        if checked is None:
            continue
        drift = _drift(sides)
        if first_round and first is None and "b" in evidence.suspects:
            rows |= _most_suspect(evidence)
        elif first_round and drift is not None and first is None:
            rows |= {*outliers(drift), *outliers(_with_keys_and_values(sides, drift))} - set(checked)
        found = first.finding if first and first.finding.request == sides.b.line.number else None
        if found is None or found.stage != "prefill" or not found.position or found.method == "exact":
            continue
        gap = range(max((row for row in checked if row < found.position), default=-1) + 1, found.position)
        rows |= set(gap[:: -(-len(gap) // ROWS)] if gap else ())
        if len(gap) > ROWS and drift is not None and found.layer is not None and found.layer < len(drift):
            start = gap.start + onset(drift[found.layer, gap.start : gap.stop])
            rows |= set(range(max(start - ROWS // 8, gap.start), min(start + ROWS // 8, gap.stop)))
    return rows


def _most_suspect(evidence: Evidence) -> set[int]:
    """The earliest and the worst."""
    rows: set[int] = set()
    for suspects in evidence.suspects.values():
        rows |= {*sorted(suspects)[: ROWS // 2], *sorted(suspects, key=suspects.__getitem__)[-ROWS // 2 :]}
    return rows


def _drift(sides: Pair) -> np.ndarray | None:
    sketches = []
    for layer in sides.b.trace.layers():
        a, b = (side.trace.read(side.site(0, layer, "out"), sketch=True) for side in (sides.a, sides.b))
        if a is None or b is None:
            break
        sketches.append((a, b))
    return drift_by_layer(sketches, len(sides.b.line.prompt)) if sketches else None


def _with_keys_and_values(sides: Pair, drift: np.ndarray) -> np.ndarray:
    """`drift` with each layer's own before it. One wrong key among thousands hardly moves the layer's output."""
    found = []
    for layer, of_output in zip(sides.b.trace.layers(), drift):
        for tensor in [name for name in sides.b.trace.manifest.watch.whole if name in CACHE_OF]:
            a, b = (side.trace.read(side.site(0, layer, tensor)) for side in (sides.a, sides.b))
            if a is not None and b is not None:
                found.append(drift_by_layer([(a, b)], len(of_output))[0])
        found.append(of_output)
        for side in (sides.a, sides.b):
            side.trace.release()
    return np.array(found)
