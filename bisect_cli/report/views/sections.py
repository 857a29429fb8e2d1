"""The report in words: labelled lines of raw text, which every view shows in the same order.

Those about a finding are in `findings`.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

from bisect_cli.judge.results import Note
from bisect_cli.report.model import Report
from bisect_cli.report.text import counted, listed, number, setting, size, spans
from bisect_cli.report.views import tables

VERDICTS = {"agree": "AGREES", "diverge": "DIVERGES", "inconclusive": "NO VERDICT"}
LOG_LINES = 12

_RERUN = {
    "same": "The same fault as in the bundle.",
    "another": "Another fault than the one in the bundle.",
    "gone": "The bundle's fault is gone.",
}


@dataclass(frozen=True)
class Section:
    label: str
    lines: list[str]


def filled(*sections: Section) -> list[Section]:
    return [section for section in sections if section.lines]


def headline(report: Report) -> str:
    return report.summary or VERDICTS[report.verdict]


def opening(report: Report) -> list[Section]:
    """What belongs right under the verdict."""
    error = report.error.message if report.error and report.error.message not in report.summary else ""
    return filled(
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


def effects(report: Report) -> list[Section]:
    impact, facts = report.impact, []
    if impact.kl is not None:
        limit = "" if impact.max_kl is None else f" (limit {number(impact.max_kl)})"
        facts.append(f"KL(A || B) {number(impact.kl)} nats a step{limit}")
    if impact.top1_agreement is not None:
        facts.append(f"same top token at {number(100 * impact.top1_agreement)}% of steps")
    costs = [f"{tensor} {error} ({format})" for tensor, format, error in tables.costs(report).rows[:3]]
    return filled(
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
    return filled(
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
    return filled(Section("Unpaired", pairs), Section("Names", guesses))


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
    if not any(note.kind == "tensors" for note in report.not_checked):
        lines += [
            f"except, for want of a partner, {side.upper()}'s {listed(names, 6)}"
            for side, names in coverage.unpaired.items()
            if names
        ]
    return lines
