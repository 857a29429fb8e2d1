"""The report in words: labelled lines of raw text, which every view shows in the same order.

The first lines are chosen in `answer`, and those about a finding are in `findings`.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field

from bisect_cli.judge.results import Headroom, Note
from bisect_cli.report.model import Report
from bisect_cli.report.text import counted, listed, number, place, setting, size, spans
from bisect_cli.report.views import tables
from bisect_cli.runs import runs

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
    code: list[str] = field(default_factory=list)
    """Follows the lines, and is never wrapped."""


def filled(*sections: Section) -> list[Section]:
    return [section for section in sections if section.lines or section.code]


def opening(report: Report) -> list[Section]:
    """What belongs right under the verdict."""
    error = report.error.message if report.error and report.error.message not in report.summary else ""
    return filled(
        Section("Error", error.splitlines()),
        Section("Rerun", [_RERUN[report.rerun]] if report.rerun else []),
        Section("Plan", _plan(report)),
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


def boundary(report: Report) -> Section:
    """What a search or a shrink found."""
    if shrink := report.shrink:
        took = f"It took {counted(shrink.runs, 'run')}."
        return Section("Shrink", [*shrink.summary, *map(_note, shrink.notes), took])
    if (search := report.search) is None:
        return Section("Boundary", [])
    borders = [
        f"{key}: good at {setting(border.good)}, bad at {setting(border.bad)}"
        for key, border in [*search.settings.items(), *search.versions.items()]
    ]
    took = f"The search took {counted(search.runs, 'run')}."
    return Section("Boundary", [*borders, *search.summary, *map(_note, search.notes), took])


def failures(report: Report) -> Section:
    if (found := report.failures) is None:
        return Section("Failing", [])
    total = len(report.requests)
    of = (
        f"{total:,} requests" if found.judged == total else f"the {found.judged:,} requests that were checked"
    )
    lines = [f"{len(found.requests):,} of {of}: {spans(runs(found.requests))}"]
    return Section("Failing", lines + [f"Only those that fail {phrase}." for phrase in found.in_common])


def impact(report: Report) -> Section:
    measured, facts = report.impact, []
    if measured.top1_agreement is not None:
        share = number(100 * measured.top1_agreement)
        facts.append(
            f"same top token at {share}% of steps" if report.output == "text" else f"{share}% the same label"
        )
    if measured.cosine is not None:
        facts.append(f"cosine {number(measured.cosine, 6)}{' at the least' if report.requests[1:] else ''}")
    if measured.same_order is not None:
        facts.append(f"the results come in {'the same' if measured.same_order else 'another'} order")
    if measured.kl is not None:
        limit = "" if measured.max_kl is None else f" (limit {number(measured.max_kl)})"
        facts.append(f"mean KL {number(measured.kl)}{limit}")
    return Section("Impact", [", ".join(facts)] if facts else [])


def costs(report: Report) -> Section:
    if any(cost.kl for cost in report.impact.costs):
        dearest = [f"{tensor} {kl} ({format})" for tensor, format, _, kl in tables.costs(report).rows[:3]]
        return Section("Quantised", [f"most KL, by estimate, from {', '.join(dearest)}"])
    worst = [f"{tensor} {error} ({format})" for tensor, format, error in tables.costs(report).rows[:3]]
    return Section("Quantised", [f"most error added by {', '.join(worst)}"] if worst else [])


def _headroom(report: Report) -> list[str]:
    lines = []
    for what in ("value", "square", "scores"):
        entries = [entry for entry in report.headroom if entry.what == what]
        if entries:
            least = min(entries, key=_room)
            subject = f"{least.side.upper()}'s {place(least.layer, least.tensor)}"
            peak = number(least.peak, missing="infinity")
            verb = f"squares its input to {peak}" if what == "square" else f"reaches {peak}"
            room = _room(least)
            fits = f"{number(room)}x room in float16" if room >= 1 else "more than float16 can hold"
            lines.append(f"{subject} {verb}: {fits}")
    return lines


def _room(entry: Headroom) -> float:
    """A peak that is not finite leaves none, and a peak of zero has no figure for it."""
    return 0 if entry.peak is None else entry.headroom or math.inf


def warnings(report: Report) -> Section:
    return Section("Warning", [_note(note) for note in report.warnings])


def not_checked(report: Report) -> Section:
    lines = [_note(note) for note in report.not_checked]
    if not any(note.kind == "tensors" for note in report.not_checked):
        lines += [
            f"{side.upper()}'s tensors with no partner: {listed(names, 6)}."
            for side, names in report.coverage.unpaired.items()
            if names
        ]
    return Section("Not checked", lines)


def extent(report: Report) -> list[Section]:
    """What the first lines leave out when they name a culprit, and what never belongs in them."""
    referee = [f"by {report.coverage.referee}, to check each operation"] if report.coverage.referee else []
    measured = [impact(report), costs(report), checked(report)] if report.first else []
    return filled(Section("Headroom", _headroom(report)), *measured, Section("Recomputed", referee))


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


def checked(report: Report) -> Section:
    """How deep the comparison went."""
    coverage = report.coverage
    most_steps = max((len(request.steps) for request in report.requests), default=0)
    steps = [counted(most_steps, "step")] if most_steps else []
    if coverage.depth in ("logprobs", "tokens"):
        what = "log-probabilities" if coverage.depth == "logprobs" else "tokens"
        return Section("Checked", [", over ".join([f"no layer, only the {what}", *steps]), *coverage.replies])
    facts = []
    towers = [f"{counted(count, 'layer')} of {stack}" for stack, count in coverage.towers.items()]
    if report.output != "text" and coverage.compared:
        facts.append(f"{listed(towers, 4) or 'the output'} ({counted(coverage.compared, 'tensor')})")
    elif coverage.compared:
        facts += towers[:4]
        rows = (
            "every prompt position" if coverage.rows is None else f"prompt positions {spans(coverage.rows)}"
        )
        layers = f"{counted(coverage.layers, 'layer')} ({counted(coverage.compared, 'tensor')})"
        some = "" if coverage.requests is None else f" of {coverage.requests:,} of the requests"
        facts.append(f"{layers} at {' and '.join([rows, *steps])}{some}")
    if coverage.weights:
        facts.append(counted(coverage.weights, "weight"))
    if coverage.cache:
        facts.append("the KV cache")
    return Section("Checked", [", ".join(facts)] if facts else [])
