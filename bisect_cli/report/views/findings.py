"""The findings in detail: where each one is, who is wrong, and how that was shown."""

from __future__ import annotations

import math

from bisect_cli.judge.results import Cause, Detail, Finding
from bisect_cli.report.model import Report
from bisect_cli.report.text import counted, listed, number, place, place_of, quoted, spans
from bisect_cli.report.views import tables
from bisect_cli.report.views.sections import Section, filled
from bisect_cli.runs import runs

_METHODS = {
    "replay": "found by recomputing the operation from its own inputs",
    "drift": "found by a jump in the difference between the sides",
    "fixed": "found by the given threshold",
    "exact": "found by direct comparison",
}
_BLAME = {"a": "A is wrong", "b": "B is wrong", "both": "both sides are wrong", None: "the sides differ"}


def where(finding: Finding) -> str:
    parts = [place_of(finding)]
    if finding.position is not None:
        token = "" if finding.token is None else " " + quoted(finding.token)
        parts.append(f"position {finding.position}{token}")
    when = [f"request {finding.request}"] if finding.request else []
    when.append(f"{finding.stage} step {finding.step}" if finding.step else finding.stage)
    return f"{', '.join(parts)} ({', '.join(when)})"


def measure(finding: Finding) -> str:
    if finding.error is None:
        return ""
    allowed = "" if finding.threshold is None else f", allowed {number(finding.threshold)}"
    return f": error {number(finding.error)}{allowed}"


def failing_layers(finding: Finding) -> str | None:
    return finding.group or (f"layers {spans(runs(finding.layers))}" if len(finding.layers) > 1 else None)


def _worst_heads(detail: Detail | None, most: int = 4) -> str | None:
    if detail is None or len(detail.heads) < 2:
        return None
    errors = [math.inf if error is None else error for error in detail.heads]
    ranked = sorted(range(len(errors)), key=lambda head: -errors[head])
    shown = ", ".join(
        f"{head} ({number(detail.heads[head], missing=tables.NOT_FINITE)})" for head in ranked[:most]
    )
    return f"worst of {len(ranked)} heads: {shown}"


def culprit(finding: Finding) -> Section:
    blame = _BLAME[finding.side] + ("" if finding.rank is None else f" on rank {finding.rank}")
    extent = [f"{blame}, {_METHODS[finding.method]}"]
    if finding.rows > 1:
        extent.append(f"off at {finding.rows:,} positions")
        if finding.worst_position not in (None, finding.position):
            error = number(finding.worst_error, missing=tables.NOT_FINITE)
            extent[-1] += f", worst at position {finding.worst_position} ({error})"
    lines = [where(finding) + measure(finding), "; ".join(extent)]
    names, sources = finding.names, finding.sources
    origins = [" at ".join(filter(None, pair)) for pair in ((names.a, sources.a), (names.b, sources.b))]
    if origins[0] and origins[0] == origins[1]:
        lines.append(f"A and B: {origins[0]}")
    else:
        lines += [f"{letter}: {origin}" for letter, origin in zip("AB", origins) if origin]
    if finding.line:
        files = dict.fromkeys(each.file for each in (finding.line, *finding.line.candidates))
        lines.append(f"the line is in {' or '.join(files)}")
    if heads := _worst_heads(finding.detail):
        lines.append(heads)
    return Section("Evidence", lines)


def causes(report: Report) -> list[Cause]:
    return report.causes or (report.first.causes if report.first else [])


def attention(report: Report) -> Section:
    lines = []
    for cause in causes(report):
        if seen := cause.attended:
            padding = f", and {counted(seen.padding, 'slot')} of padding" if seen.padding else ""
            lines.append(
                f"position {seen.position} should attend to {spans(seen.expected)}; "
                f"it attended to {spans(seen.actual)}{padding}"
            )
    return Section("Attention", lines)


def confirmation(report: Report) -> list[Section]:
    return filled(
        Section("Confirmed", [trial.message for trial in report.confirmation if trial.confirmed]),
        Section("Unconfirmed", [trial.message for trial in report.confirmation if not trial.confirmed]),
    )


def _other_groups(report: Report) -> list[list[Finding]]:
    """The findings after the first, by tensor, side and cause."""

    def identity(finding: Finding) -> tuple[object, ...]:
        return finding.request, finding.stage, finding.step, finding.layer, finding.tensor, finding.side

    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in report.findings:
        if report.first is None or identity(finding) != identity(report.first):
            kinds = tuple(cause.kind for cause in finding.causes)
            groups.setdefault((finding.tensor, finding.side, kinds), []).append(finding)
    return list(groups.values())


def others_in_short(report: Report) -> Section:
    places = []
    for earliest, *_ in _other_groups(report):
        facts = [cause.kind for cause in earliest.causes]
        if earliest.side in ("a", "both"):
            facts.append(_BLAME[earliest.side])
        name = place(earliest.layer, earliest.tensor)
        places.append(f"{name} ({', '.join(facts)})" if facts else name)
    return Section("Also", [listed(places, 4)] if places else [])


def others(report: Report) -> Section:
    """One line for each tensor and cause, at its earliest place."""
    lines = []
    for earliest, *later in _other_groups(report):
        parts = [where(earliest) + measure(earliest)]
        if earliest.module:
            parts.append(earliest.module)
        if earliest.line:
            parts.append(f"{earliest.line.file}:{earliest.line.number}")
        if earliest.side in ("a", "both"):
            parts.append(_BLAME[earliest.side])
        if earliest.rank is not None:
            parts.append(f"on rank {earliest.rank}")
        parts += [cause.kind for cause in earliest.causes]
        if layers := failing_layers(earliest):
            parts.append(f"in {layers}")
        if later:
            parts.append(f"and {len(later):,} more like it")
        lines.append("; ".join(parts))
    return Section("Also", lines)
