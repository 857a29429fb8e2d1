"""The report in words: labelled lines of raw text, which every view shows in the same order."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

from bisect_cli.report import tables
from bisect_cli.report.model import Cause, Detail, Finding, Note, Report
from bisect_cli.report.text import counted, listed, number, quoted, runs, setting, size, spans

VERDICTS = {"agree": "AGREES", "diverge": "DIVERGES", "inconclusive": "NO VERDICT"}
LOG_LINES = 12

_METHODS = {"replay": "by replay", "drift": "by drift", "fixed": "by the given threshold", "exact": "exactly"}
_BLAME = {"a": "A is wrong", "b": "B is wrong", "both": "both sides are wrong", None: "the sides differ"}
_RERUN = {
    "same": "The same fault as in the bundle.",
    "another": "Another fault than the one in the bundle.",
    "gone": "The bundle's fault is gone.",
}


@dataclass(frozen=True)
class Section:
    label: str
    lines: list[str]


def _filled(*sections: Section) -> list[Section]:
    return [section for section in sections if section.lines]


def headline(report: Report) -> str:
    return report.summary or VERDICTS[report.verdict]


def opening(report: Report) -> list[Section]:
    """What belongs right under the verdict."""
    error = report.error.message if report.error and report.error.message not in report.summary else ""
    return _filled(
        Section("Error", error.splitlines()),
        Section("Rerun", [_RERUN[report.rerun]] if report.rerun else []),
        Section("Plan", _plan(report)),
        Section("Boundary", _boundary(report)),
    )


def log_end(report: Report) -> list[str]:
    return report.error.log.rstrip().splitlines()[-LOG_LINES:] if report.error and report.error.log else []


def _plan(report: Report) -> list[str]:
    if (plan := report.plan) is None:
        return []
    facts = [f"{plan.passes} pass{'' if plan.passes == 1 else 'es'}"]
    for count, what in ((plan.memory_bytes, "memory"), (plan.disk_bytes, "disk")):
        if count is not None:
            facts.append(f"about {size(count)} of {what}")
    facts.append("both sides at once" if plan.concurrent else "one side at a time")
    return [", ".join(facts), *plan.sentences]


def _boundary(report: Report) -> list[str]:
    if (search := report.search) is None:
        return []
    borders = [
        f"{key}: good at {setting(border.good)}, bad at {setting(border.bad)}"
        for key, border in [*search.settings.items(), *search.versions.items()]
    ]
    return [
        *borders,
        *search.summary,
        *map(_note, search.notes),
        f"The search took {counted(search.runs, 'run')}.",
    ]


def where(finding: Finding) -> str:
    parts = [finding.tensor] if finding.layer is None else [f"layer {finding.layer}", finding.tensor]
    if finding.position is not None:
        token = "" if finding.token is None else " " + quoted(finding.token)
        parts.append(f"position {finding.position}{token}")
    when = [f"request {finding.request}"] if finding.request else []
    when.append(f"{finding.stage} step {finding.step}" if finding.step else finding.stage)
    return f"{', '.join(parts)} ({', '.join(when)})"


def _measure(finding: Finding) -> str:
    if finding.error is None:
        return ""
    allowed = "" if finding.threshold is None else f", allowed {number(finding.threshold)}"
    return f": error {number(finding.error)}{allowed}"


def _layers(finding: Finding) -> str | None:
    return finding.group or (f"layers {spans(runs(finding.layers))}" if len(finding.layers) > 1 else None)


def worst_heads(detail: Detail | None, most: int = 4) -> str | None:
    if detail is None or len(detail.heads) < 2:
        return None
    ranked = sorted(enumerate(detail.heads), key=lambda head: -math.inf if head[1] is None else -head[1])
    shown = ", ".join(f"{head} ({number(error, missing=tables.NOT_FINITE)})" for head, error in ranked[:most])
    return f"worst of {len(ranked)} heads: {shown}"


def culprit(finding: Finding) -> Section:
    blame = _BLAME[finding.side] + ("" if finding.rank is None else f" on rank {finding.rank}")
    extent = [f"{blame}, judged {_METHODS[finding.method]}"]
    if finding.rows > 1:
        extent.append(f"{finding.rows:,} rows over")
        if finding.worst_position not in (None, finding.position):
            error = number(finding.worst_error, missing=tables.NOT_FINITE)
            extent[-1] += f", worst at position {finding.worst_position} ({error})"
    if layers := _layers(finding):
        extent.append(f"fails in {layers}")
    lines = [where(finding) + _measure(finding), "; ".join(extent)]
    names, sources = finding.names, finding.sources
    origins = [" at ".join(filter(None, pair)) for pair in ((names.a, sources.a), (names.b, sources.b))]
    if origins[0] and origins[0] == origins[1]:
        lines.append(f"A and B: {origins[0]}")
    else:
        lines += [f"{letter}: {origin}" for letter, origin in zip("AB", origins) if origin]
    if heads := worst_heads(finding.detail):
        lines.append(heads)
    return Section("Culprit", lines)


def causes(report: Report) -> list[Cause]:
    return report.causes or (report.first.causes if report.first else [])


def explanation(report: Report) -> list[Section]:
    """Why, the proof of it, and the next step."""
    lines = []
    for cause in causes(report):
        lines.append(f"{cause.kind}: {cause.evidence}")
        if seen := cause.attended:
            padding = f", and {counted(seen.padding, 'slot')} of padding" if seen.padding else ""
            lines.append(
                f"position {seen.position} should attend to {spans(seen.expected)}; "
                f"it attended to {spans(seen.actual)}{padding}"
            )
    if report.first and not lines:
        lines = ["no cause confirmed" + (f": {report.first.shape}" if report.first.shape else "")]
    return _filled(
        Section("Cause", lines),
        Section("Confirmed", [trial.message for trial in report.confirmation if trial.confirmed]),
        Section("Unconfirmed", [trial.message for trial in report.confirmation if not trial.confirmed]),
        Section("Try", list(dict.fromkeys(cause.advice for cause in causes(report) if cause.advice))),
    )


def other_findings(report: Report) -> Section:
    """One line for each tensor and cause, at its earliest place."""

    def identity(finding: Finding) -> tuple[object, ...]:
        return finding.request, finding.stage, finding.step, finding.layer, finding.tensor, finding.side

    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in report.findings:
        if report.first is None or identity(finding) != identity(report.first):
            kinds = tuple(cause.kind for cause in finding.causes)
            groups.setdefault((finding.tensor, finding.side, kinds), []).append(finding)
    lines = []
    for earliest, *later in groups.values():
        parts = [where(earliest) + _measure(earliest)]
        if earliest.side in ("a", "both"):
            parts.append(_BLAME[earliest.side])
        if earliest.rank is not None:
            parts.append(f"on rank {earliest.rank}")
        parts += [cause.kind for cause in earliest.causes]
        if layers := _layers(earliest):
            parts.append(f"in {layers}")
        if later:
            parts.append(f"and {len(later):,} more like it")
        lines.append("; ".join(parts))
    return Section("Also", lines)


def effects(report: Report) -> list[Section]:
    impact, facts = report.impact, []
    if impact.kl is not None:
        limit = "" if impact.max_kl is None else f" (limit {number(impact.max_kl)})"
        facts.append(f"KL(A || B) {number(impact.kl)} nats a step{limit}")
    if impact.top1_agreement is not None:
        facts.append(f"same top token at {number(100 * impact.top1_agreement)}% of steps")
    costs = [f"{tensor} {error} ({format})" for tensor, format, error in tables.costs(report).rows[:3]]
    return _filled(
        Section("Impact", [", ".join(facts)] if facts else []),
        Section("Quantised", [f"most error added by {', '.join(costs)}"] if costs else []),
        Section("Headroom", _headroom(report)),
    )


def _headroom(report: Report) -> list[str]:
    lines = []
    for what in ("value", "square"):
        entries = [entry for entry in report.headroom if entry.what == what]
        if entries:
            # A peak that is not finite has no headroom at all; a finite one with none given is zero.
            least = min(entries, key=lambda e: 0 if e.peak is None else e.headroom or math.inf)
            subject = f"{least.side.upper()}'s {tables.place(least.layer, least.tensor)}"
            peak = number(least.peak, missing="infinity")
            verb = f"reaches {peak}" if what == "value" else f"squares its input to {peak}"
            room = least.headroom or (0 if least.peak is None else math.inf)
            fits = f"{number(room)}x room in float16" if room >= 1 else "more than float16 can hold"
            lines.append(f"{subject} {verb}: {fits}")
    return lines


def limits(report: Report) -> list[Section]:
    """How far the verdict can be trusted."""
    return _filled(
        Section("Warning", [_note(note) for note in report.warnings]),
        Section("Checked", _coverage(report)),
        Section("Not checked", [_note(note) for note in report.not_checked]),
    )


def unpaired(report: Report) -> list[Section]:
    """For someone who ports a model: what found no partner, and the table that would give it one."""
    coverage = report.coverage
    width = max((len(names.a or "") for names in coverage.likely_pairs), default=0)
    pairs = [f"A {names.a or '-':{width}}  B {names.b or '-'}" for names in coverage.likely_pairs]
    guesses = []
    for side, table in coverage.names.items():
        guesses.append(f"A guess to start from. Save it as {side}.json, and add -{side} names={side}.json")
        guesses += json.dumps(table, indent=1).splitlines()
    return _filled(Section("Unpaired", pairs), Section("Names", guesses))


def _note(note: Note) -> str:
    return f"{note.message} Rerun with {note.rerun_with}" if note.rerun_with else note.message


def _coverage(report: Report) -> list[str]:
    coverage = report.coverage
    facts = []
    if coverage.compared:
        facts.append(f"{counted(coverage.compared, 'tensor')} in {counted(coverage.layers, 'layer')}")
    if coverage.weights:
        facts.append(counted(coverage.weights, "weight"))
    if coverage.cache:
        facts.append("the KV cache")
    if coverage.compared:
        facts.append(
            "every position" if coverage.rows is None else f"in full at positions {spans(coverage.rows)}"
        )
    lines = (
        [", ".join(facts) + (f"; referee: {coverage.referee}" if coverage.referee else "")] if facts else []
    )
    if not any(note.kind == "unpaired" for note in report.not_checked):
        lines += [
            f"except, for want of a partner, {side.upper()}'s {listed(names, 6)}"
            for side, names in coverage.unpaired.items()
            if names
        ]
    return lines
