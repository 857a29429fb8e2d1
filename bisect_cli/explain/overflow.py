"""Overflow and headroom inside a module: a float16 torch side runs again, and notes each operator's peak."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bisect_cli.errors import NoVerdict
from bisect_cli.explain.line import runs_torch
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.results import Cause, Finding, Headroom, Letter
from bisect_cli.recording.passes import Passes, Traces
from bisect_hooks.core.formats import FLOAT16_MAX
from bisect_hooks.core.operators import SCORES, Peak, Peaks, Probe
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import UNWATCHED


def operator_peaks(passes: Passes, traces: Traces, faults: Sequence[Fault]) -> dict[Letter, Sequence[Peak]]:
    """Of one request's prefill, and of its steps up to the first fault."""
    first = faults[0].finding if faults else None
    lines = passes.work.lines
    line = next((line for line in lines if first and line.number == first.request), lines[0])
    work = passes.work.around([line]).cut(line.request, first.step + 1 if first else 1)
    found: dict[Letter, Sequence[Peak]] = {}
    sides: tuple[Letter, ...] = ("b",) if passes.alone else ("b", "a")
    for side in sides:
        source = passes.source(side)
        if runs_torch(source) and "float16" in (source.description.dtype, source.description.matmul):
            passes.progress(f"Measuring {side.upper()}'s headroom", None)
            job = Job(work.following(traces.of(side)), UNWATCHED, probe=Probe(peaks=True))
            try:
                found[side] = Peaks.read(source.record(job).path).peaks
            except NoVerdict:
                continue  # the headroom of the recorded tensors is still reported
    return found


def headroom_of(peaks: Mapping[Letter, Sequence[Peak]]) -> list[Headroom]:
    return [
        Headroom(
            side=side,
            layer=peak.layer,
            tensor=f"{peak.name} ({peak.operator})".strip(),
            what="scores" if peak.operator == SCORES else "value",
            peak=peak.value,
            headroom=FLOAT16_MAX / peak.value,
        )
        for side, own in peaks.items()
        for peak in own
    ]


def is_unexplained(faults: Sequence[Fault]) -> bool:
    """The first fault is a value that is not finite, and no hypothesis has reproduced it."""
    found = faults[0].finding if faults else None
    return bool(found and found.stage in ("prefill", "decode") and found.error is None and not found.causes)


def with_overflow(faults: Sequence[Fault], peaks: Mapping[Letter, Sequence[Peak]]) -> list[Fault]:
    """Such a fault gets its cause where its side was seen to overflow first in that very module."""
    if not is_unexplained(faults):
        return list(faults)
    found = faults[0].finding
    own = peaks.get("a" if found.side == "a" else "b", ())
    peak = next((peak for peak in own if peak.first and _is_in(peak, found)), None)
    if peak is None:
        return list(faults)
    cause = Cause(
        kind="overflow",
        evidence=(
            f"The result of {peak.operator} in {peak.module} reaches {peak.value:,.0f}, past float16's 65,504. "
            "No operator overflows before it."
        ),
        advice="Use bfloat16 or float32.",
    )
    return [replace(faults[0], finding=found.model_copy(update={"causes": [cause]})), *faults[1:]]


def _is_in(peak: Peak, found: Finding) -> bool:
    return peak.layer == found.layer and f"{peak.module}.".startswith(f"{found.module}.")
