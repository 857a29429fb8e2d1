"""A side under torch.compile. Its layers were judged uncompiled; here its compiled run is held against that one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bisect_cli.explain.disturbance import moved
from bisect_cli.explain.miscompiled import CompiledSide
from bisect_cli.explain.survey import Survey
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.recorded import Pair, Recorded
from bisect_cli.judge.results import Letter, Note
from bisect_cli.judge.rows import pair
from bisect_cli.recording.passes import Passes
from bisect_hooks.core.compiled import Compiled, Compiling
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.names import CACHES
from bisect_hooks.core.trace import Trace

# A step up of this size, from one layer's cache to the next or to the logits, is worth a look inside the graphs.
# It decides nothing, so it can be far below the limit for a fault.
STEP_UP = 3  # times the largest error before it,
ROUNDINGS = 3  # and this many u
FLOOR = 2e-5


@dataclass
class Checked:
    faults: list[Fault]
    notes: list[Note] = field(default_factory=list)
    sides: set[Letter] = field(default_factory=set)  # whose unwatched run is accounted for


def check(
    passes: Passes, pairs: Sequence[Pair], faults: list[Fault], survey: Survey, closely: bool
) -> Checked:
    """With `closely`, a faulty module is compiled once more, to name the operator."""
    checked, deployed = Checked(faults), list(pairs)
    letters: tuple[Letter, ...] = ("b",) if passes.alone else ("b", "a")
    for letter in letters if pairs else ():
        lines = [getattr(sides, letter) for sides in pairs]
        if not (passes.source(letter).live and lines[0].description.compiled):
            continue
        side = CompiledSide(letter, passes, lines)
        passes.progress(f"Running {letter.upper()} compiled", None)
        compiled = side.run(Compiling())
        deployed = [
            replace(sides, **{letter: side.same_line(line, compiled)}) for sides, line in zip(deployed, lines)
        ]
        survey.take_answers(deployed)  # what the difference costs is a matter of the deployed logits
        _check_side(side, compiled, checked, closely)
    return checked


def _check_side(side: CompiledSide, compiled: Trace, checked: Checked, closely: bool) -> None:
    who, apart = side.letter.upper(), moved(side.lines, side.watched, compiled)
    if apart and (
        moved(side.lines, side.watched, side.run(Compiling("off")))
        or moved(side.lines, compiled, side.run(Compiling()))
    ):
        return  # it is the hooks that change it, or it differs from itself
    checked.sides.add(side.letter)
    if not Compiled.read(compiled.path).graphs:
        message = f"{who} calls torch.compile, but no compiled code ran, so none was checked."
        checked.notes.append(Note(kind="compile", message=message))
        return
    if not apart and not _steps_up(side, compiled):
        return

    own = [fault for fault in checked.faults if (fault.finding.side or "b") in (side.letter, "both")]
    own = [fault for fault in own if fault.finding.stage in ("weights", "prefill", "decode")]
    inspection = side.inspect()
    found = side.miscompiled(inspection, closely)
    if inspection is None and not apart:
        message = f"{who}'s compiled run moves a little more than expected, and its graphs could not be looked into."
        checked.notes.append(Note(kind="compile", message=message))
    if own:
        # From a fault on, a fused kernel may be right where the uncompiled code is wrong.
        first = own[0].finding
        found = [f for f in found if f.order < own[0].order and f.finding.module != first.module]
        if apart and not found:
            message = (
                f"The fault was found in {who}'s uncompiled run. Compiled, its logits are others, "
                "so the fault may not show there. The KL is that of the compiled run."
            )
            checked.notes.append(Note(kind="watching", message=message))
    elif apart and not found:
        found, notes = side.elusive(compiled, inspection)
        checked.notes += notes
    checked.faults = sorted([*checked.faults, *found], key=lambda fault: fault.order)


def _steps_up(side: CompiledSide, compiled: Trace) -> bool:
    least = max(ROUNDINGS * roundoff(side.format), FLOOR)
    sites = [(layer, cache) for layer in compiled.layers() for cache in CACHES]
    for line in side.lines:
        before, again = 0.0, side.same_line(line, compiled)
        for site in (*sites, (None, "logits")):
            error = _largest_error(line, again, *site)
            if error > STEP_UP * before + least:
                return True
            before = max(before, error)
    return False


def _largest_error(one: Recorded, other: Recorded, layer: int | None, tensor: str) -> float:
    first, second = one.table(layer, tensor), other.table(layer, tensor)
    compared = pair(layer, tensor, first, second) if first and second else None
    return float(np.nan_to_num(compared.errors, posinf=np.inf).max()) if compared else 0.0
