"""What a search has found, in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from packaging.version import Version

from bisect_cli.case.secrets import redact
from bisect_cli.judge.results import Finding, Note
from bisect_cli.report.model import Report, SearchTrial
from bisect_cli.report.text import clip, counted, listed, setting
from bisect_cli.report.views.findings import where
from bisect_cli.searching.lines import Edge, Line
from bisect_cli.searching.modules import KeptModules
from bisect_cli.searching.results import GOOD, OTHER, SAME, SKIPPED
from bisect_cli.searching.settings import Trigger

NOT_REPEATABLE = Note(
    kind="not_repeatable",
    message="The result is not repeatable: the same case gave two answers, so any boundary here may be chance.",
)
A_IS_WRONG = Note(
    kind="a_is_wrong",
    message='A is the wrong side, so "bad" marks where B stops sharing its fault. Swap the sides.',
)


def not_first(fault: Finding) -> Note:
    message = (
        f"This boundary is that of the fault at {where(fault)}. In the smallest case another fault comes before "
        "it, and the verdict, culprit and cause describe that other one."
    )
    return Note(kind="not_first", message=message)


def spelt(changes: Mapping[str, Any]) -> str:
    values = redact(changes).items()
    return ", ".join(f"{key} unset" if value is None else f"{key}={setting(value)}" for key, value in values)


def trial_line(number: int, trial: SearchTrial) -> str:
    line = f"Trial {number}, {clip(spelt(trial.changed), 160) or 'as given'}: {trial.result}"
    return f"{line}: {trial.message}" if trial.message else line


def passes(key: str, edge: Edge) -> str:
    if not edge.exact:
        return f"{key} goes from {_figure(edge.good)} to {_figure(edge.bad)}"
    return f"{key} {'exceeds' if edge.bad > edge.good else 'is below'} {_figure(edge.good)}"


def trigger(found: Trigger, first: bool, others_differ: bool) -> str:
    parts = [
        passes(key, found.edges[key]) if key in found.edges else spelt({key: value})
        for key, value in found.changes.items()
        if key in found.blamed
    ]
    text = f"{'Wrong' if first else 'Also wrong'} as soon as {' and '.join(parts)}"
    text += ", together" if len(parts) > 1 else ""
    if found.inseparable:
        text += " (none of them can be changed back alone and still run)"
    elif found.to_run:
        text += f", which runs only with {spelt({key: found.changes[key] for key in found.to_run})}"
    return text + (", with every other setting as in A." if others_differ else ".")


def release(package: str, edge: Edge) -> str:
    if not edge.exact:
        earlier, later = sorted((edge.good, edge.bad), key=Version)
        return (
            f"{'Broken' if later == edge.bad else 'Fixed'} after {package} {earlier}, in {later} at the latest: "
            "the releases between them could not run."
        )
    if Version(edge.good) < Version(edge.bad):
        return f"Broken by {package} {edge.bad}: {edge.good} does not have the fault."
    return f"Fixed by {package} {edge.good}: {edge.bad} still has the fault."


def no_edge(key: str, line: Line) -> str:
    def values(*results: str) -> str:
        places = sorted(place for place, result in line.seen.items() if result in results)
        return listed([setting(line.scale.value(place)) for place in places], 12)

    rest = f" It could not run at {values(SKIPPED)}." if values(SKIPPED) else ""
    if SAME in line.seen.values():
        return f"No boundary in {key}: the fault is there at {values(SAME)}.{rest}"
    return f"No boundary in {key}: the fault is not there at {values(*GOOD) or 'any value that ran'}.{rest}"


def edge_notes(key: str, edge: Edge) -> list[Note]:
    line, notes = edge.line, []
    if not edge.exact:
        low, high = sorted((edge.good_at, edge.bad_at))
        tried = [setting(line.scale.value(place)) for place in sorted(line.seen) if low < place < high]
        message = f"The boundary of {key} lies among values that could not run: {listed(tried, 8)}."
        notes.append(Note(kind="skipped", message=message))
    if line.seen.get(edge.good_at) == OTHER:
        message = f"At {key}={setting(edge.good)} this fault is gone, but the sides diverge in another place."
        notes.append(Note(kind="other_fault", message=message))
    if strays := edge.strays():
        seen = [
            f"{'bad' if line.seen[p] == SAME else 'good'} at {setting(line.scale.value(p))}" for p in strays
        ]
        message = f"{key} is not monotonic: it is also {listed(seen, 4)}, so this boundary is one of several."
        notes.append(Note(kind="not_monotonic", message=message))
    return notes


def amount(lengths: Sequence[int], steps: int) -> str:
    return (
        f"{counted(len(lengths), 'request')} of {counted(sum(lengths), 'token')} and {counted(steps, 'step')}"
    )


def symptom(report: Report) -> list[str]:
    """The smallest case seldom shows it any more."""
    request = report.requests[report.first.request] if report.first else None
    if request is None or request.a.text == request.b.text or None in (request.a.text, request.b.text):
        return []
    a, b = (clip(side.text or "", 80) for side in (request.a, request.b))
    return [f'Before shrinking, A said "{a}" and B said "{b}".']


def kept_modules(kept: KeptModules, patterns: Sequence[str]) -> str:
    result = "agree" if kept.report.verdict == "agree" else "come closer, but still diverge,"
    kl = kept.report.impact.kl
    remains = "" if kl is None else f" A KL of {kl:.2g} remains."
    return f"The sides {result} with keep_float32={','.join(patterns)}{_need(kept.fewest)}.{remains}"


def kept_operations(count: int, fewest: bool, patterns: Sequence[str]) -> str:
    kept = f"{counted(count, 'operation')} in float32{_need(fewest)}"
    return f"The sides agree with {kept}: keep_float32={','.join(patterns)}"


def _need(fewest: bool) -> str:
    return ", and none can be spared" if fewest else " (not each was shown to be needed)"


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else setting(value)
