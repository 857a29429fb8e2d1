"""What the replay of an encoder cannot show, since it takes each side's watched run and its inputs as given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bisect_cli.explain.disturbance import RECOMPILED, RECOMPILED_FLOOR, recorded_unwatched
from bisect_cli.judge.faults import Fault, finding
from bisect_cli.judge.inputs import ANOTHER_LIBRARY, distance
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.results import Cause, Finding, Letter, Note
from bisect_cli.judge.rows import Compared
from bisect_cli.judge.towers import side_by_side
from bisect_cli.recording.passes import Passes, Traces
from bisect_hooks.core.formats import coarsest, roundoff
from bisect_hooks.core.processed import recorded_inputs
from bisect_hooks.core.recording import Job
from bisect_hooks.core.towers import OUTPUT, tower_site
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import UNWATCHED, Description, Rows

SMALL_LOGITS = 0.25  # the length of a row of logits, below which its error no longer counts as relative


def output_of(trace: Trace, line: Line) -> Rows | None:
    return trace.read(tower_site(line.request, line.sequence, OUTPUT))


def other_shape(line: Line) -> Fault:
    found = Finding(
        stage="prefill",
        request=line.number,
        tensor="output",
        method="exact",
        tower="",
        shape="the sides' outputs differ in shape",
    )
    return Fault(found, rank=np.inf, in_tower=True)


def swapped_labels(a: Description, b: Description) -> list[Fault]:
    """The same labels under other numbers make another answer of the same logits."""
    if a.gives not in ("label", "labels") or a.labels == b.labels or sorted(a.labels) != sorted(b.labels):
        return []
    number = next(number for number, name in enumerate(a.labels) if name != b.labels[number])
    cause = Cause(
        kind="config",
        evidence=f"Label {number} is {a.labels[number]} on A and {b.labels[number]} on B.",
        advice="Give B the id2label of A's config.",
    )
    return [Fault(Finding(stage="sampling", tensor="labels", method="exact", causes=[cause]))]


def unlike_inputs(traces: Traces, line: Line) -> list[str]:
    """The inputs that the models were not given alike, such as token types, if their outputs are apart too."""
    a, b = (recorded_inputs(trace, line.request, line.sequence) for trace in (traces.a, traces.b))
    keys = [key for key in a if key in b and distance(a[key], b[key]) > ANOTHER_LIBRARY]
    # An array of one value throughout, as a mask of ones, is what a model assumes without it.
    keys += [
        key for key, array in (a | b).items() if not (key in a and key in b) and np.unique(array).size > 1
    ]
    return keys if keys and _apart(traces.a, traces.b, line) else []


def changed_by_watching(
    passes: Passes, traces: Traces, lines: Sequence[Line]
) -> Iterator[tuple[Fault, Note]]:
    """A side that watching may change, such as a graph whose fusions it undoes, is held to its deployed run."""
    sides: tuple[Letter, ...] = ("b",) if passes.alone else ("a", "b")
    for side in sides:
        source, watched = passes.source(side), traces.of(side)
        if not source.live:
            unwatched = recorded_unwatched(watched)
        elif watched.manifest.description.disturbed:
            unwatched = source.record(Job(passes.work.requests, UNWATCHED))
        else:
            unwatched = None
        if unwatched is None:
            continue
        message = (
            f"Watching changes {side.upper()}: unwatched, it has another output. The layers were judged "
            "on the watched run, so they may not show the deployed one's fault."
        )
        for line in lines:
            if between := _apart(watched, unwatched, line, _least_size(watched)):
                found = finding(between, line.number, "drift", side, None).model_copy(update={"tower": ""})
                yield Fault(found, rank=np.inf, in_tower=True), Note(kind="watching", message=message)


def _least_size(trace: Trace) -> float:
    """A head's few logits may all happen to lie near zero, and their rounding is no smaller for that."""
    return SMALL_LOGITS if trace.manifest.description.gives in ("label", "labels", "score") else 0.0


def _apart(first: Trace, second: Trace, line: Line, least_size: float = 0.0) -> Compared | None:
    """The two outputs, if they are further apart than other kernels would take them."""
    between = side_by_side("output", output_of(first, line), output_of(second, line))
    if between is None:
        return None
    between = between.allowing(allowed_between(first, second) * np.maximum(least_size / between.scale, 1))
    return between if between.failing.any() else None


def allowed_between(first: Trace, second: Trace) -> float:
    """The relative error that other kernels may put between two runs' outputs."""
    formats = []
    for manifest in (first.manifest, second.manifest):
        formats += [manifest.description.dtype, manifest.description.matmul, manifest.description.narrowest]
        formats += [weight.input_format or "float32" for weight in manifest.weights.values()]
    return max(RECOMPILED * roundoff(coarsest(formats)), RECOMPILED_FLOOR)
