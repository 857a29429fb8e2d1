"""Whether a side, when nobody watches, is the one that was judged."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from bisect_cli.judge.drift import Jumps
from bisect_cli.judge.faults import Fault, finding, with_causes
from bisect_cli.judge.recorded import Pair, Recorded
from bisect_cli.judge.results import Cause, Letter, Note
from bisect_cli.judge.rows import Compared, pair
from bisect_cli.judge.tokens import first_difference
from bisect_cli.recording.passes import Passes, Traces
from bisect_hooks.core.formats import coarsest, roundoff
from bisect_hooks.core.manifest import UNWATCHED_FOLDER
from bisect_hooks.core.names import CACHES
from bisect_hooks.core.recording import Job
from bisect_hooks.core.trace import Trace, is_trace
from bisect_hooks.core.types import UNWATCHED, Watch

# Another compilation of one model rounds in other places: it moves the logits as far as the format itself does.
RECOMPILED = 40  # in u
RECOMPILED_FLOOR = 2e-4


def check(
    passes: Passes, own: Traces, pairs: Sequence[Pair], faults: list[Fault], settled: Collection[Letter] = ()
) -> tuple[list[Fault], list[Note]]:
    """The faults, with what this shows added, and any warning. The sides in `settled` need no check."""
    faults, warnings = (
        (faults, []) if "b" in settled else _check("b", passes, own.b, [p.b for p in pairs], faults)
    )
    if faults or passes.alone or "a" in settled or (passes.a.live and not passes.a.description.disturbed):
        return faults, warnings
    return _check("a", passes, own.a, [p.a for p in pairs], faults)


def _check(
    side: Letter, passes: Passes, own: Trace, lines: Sequence[Recorded], faults: list[Fault]
) -> tuple[list[Fault], list[Note]]:
    if not lines:
        return faults, []
    source, watched, who = passes.source(side), lines[0].trace, side.upper()
    if not source.live:
        return _check_recorded(side, watched, lines, faults)
    disturbed = source.description.disturbed or watched.manifest.description.compiled
    if own is watched and not disturbed:
        return faults, []
    forced, unwatched = passes.work.following(watched), own
    last_needed = max((fault.finding.step for fault in faults), default=0)
    if own is watched or any(
        _same_steps(line, own) <= (line.steps - 1 if disturbed else last_needed) for line in lines
    ):
        unwatched = source.record(Job(forced, UNWATCHED))
    apart = moved(lines, watched, unwatched)
    if apart is None:
        return faults, []

    passes.progress(f"Running {who} again, since it differs from itself", None)
    repeated = source.record(Job(forced, Watch(tensors=CACHES)), fresh=True)
    flaky = moved(lines, unwatched, repeated)
    flaky = flaky or moved(lines, watched, source.record(Job(forced, watched.manifest.watch), fresh=True))
    request, logits = flaky or apart
    found = finding(logits, request, "drift", side, None)
    size = f"{found.error:.2g}" if found.error is not None else "a value that is not finite"
    if flaky:
        gap = f"{size} apart in step {found.step}'s logits"
        evidence = f"{who} differs from itself: two runs on the same tokens are {gap}."
        cause = Cause(
            kind="flaky", evidence=evidence, advice="Look for uninitialised memory, a race or dropout."
        )
        if (
            not faults
            or faults[0].finding.side == "a"
            or faults[0].finding.stage not in ("prefill", "decode")
        ):
            return sorted([*faults, Fault(with_causes(found, cause))], key=lambda fault: fault.order), []
        return [replace(faults[0], finding=with_causes(faults[0].finding, cause)), *faults[1:]], []

    message = (
        f"Watching changes {who}: unwatched, its logits at step {found.step} are {size} away from the watched ones, "
        "each time. The layers were judged on the watched run, so they may not show the deployed one's fault."
    )
    return faults or [in_cache(side, lines, repeated) or Fault(found)], [
        Note(kind="watching", message=message)
    ]


def recorded_unwatched(watched: Trace) -> Trace | None:
    """The run of the same requests with no hooks, which `record` adds where watching may change a side."""
    folder = watched.path / UNWATCHED_FOLDER
    if not is_trace(folder):
        return None
    unwatched = Trace(folder)
    asked = [[(r.index, r.sequences) for r in trace.manifest.requests] for trace in (watched, unwatched)]
    return unwatched if asked[0] == asked[1] else None


def _check_recorded(
    side: Letter, watched: Trace, lines: Sequence[Recorded], faults: list[Fault]
) -> tuple[list[Fault], list[Note]]:
    unwatched = recorded_unwatched(watched)
    apart = moved(lines, watched, unwatched) if unwatched else None
    if apart is None:
        return faults, []
    found = finding(apart[1], apart[0], "drift", side, None)
    message = (
        f"{side.upper()}'s unwatched run has other logits than its watched one at step {found.step}. "
        "The layers were judged on the watched run, so they may not show the deployed one's fault."
    )
    return faults or [Fault(found)], [Note(kind="watching", message=message)]


def _same_steps(watched: Recorded, other: Trace) -> int:
    """For how many steps `other` had the tokens that the watched run had."""
    line = watched.line
    if other.request(line.request).sequences[line.sequence] != line.prompt:
        return 0
    parted = first_difference(*(trace.fed(line.request, line.sequence) for trace in (watched.trace, other)))
    return watched.steps if parted is None else min(parted + 1, watched.steps)


def narrowest_format(recorded: Recorded) -> str:
    weights = recorded.trace.manifest.weights.values()
    inputs = (weight.input_format or "float32" for weight in weights)
    return coarsest(
        [
            recorded.description.dtype,
            recorded.description.matmul,
            recorded.description.attention_inputs,
            *inputs,
        ]
    )


def moved(lines: Sequence[Recorded], first: Trace, second: Trace) -> tuple[int, Compared] | None:
    for recorded in lines:
        steps = min(_same_steps(recorded, trace) for trace in (first, second))
        one, two = (Recorded(trace, recorded.line, steps).table(None, "logits") for trace in (first, second))
        if one and two and (logits := pair(None, "logits", one, two)):
            formats = [narrowest_format(recorded), one.format]
            limit = max(RECOMPILED * roundoff(coarsest(formats)), RECOMPILED_FLOOR)
            if (logits := logits.allowing(np.full(len(logits.errors), limit))).failing.any():
                return recorded.line.number, logits
    return None


def in_cache(side: Letter, lines: Sequence[Recorded], unwatched: Trace) -> Fault | None:
    """The cache can be read without hooks, and brackets the fault: it lies before the first entry that jumps."""
    for recorded in lines:
        again = Recorded(unwatched, recorded.line, recorded.steps, recorded.vocab)
        jumps = Jumps(coarsest([again.description.dtype, again.description.matmul]))
        for layer in unwatched.layers():
            for cache in CACHES:
                watched, deployed = recorded.table(layer, cache), again.table(layer, cache)
                compared = pair(layer, cache, watched, deployed) if watched and deployed else None
                if compared and (compared := jumps.apply(compared)).failing.any():
                    return Fault(finding(compared, again.line.number, "drift", side, None))
    return None
