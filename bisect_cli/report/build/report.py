"""Puts an outcome into the report."""

from __future__ import annotations

from bisect_cli.explain.after_logits import generation_differences
from bisect_cli.explain.differences import differences
from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.results import Finding, Headroom, Note
from bisect_cli.report.build.coverage import coverage
from bisect_cli.report.build.error_map import error_map
from bisect_cli.report.build.failures import failures
from bisect_cli.report.build.left_out import left_out
from bisect_cli.report.build.names import unmatched_names
from bisect_cli.report.build.not_checked import engines_notes, not_checked
from bisect_cli.report.build.outputs import request_reports
from bisect_cli.report.build.parts import error_of, hardware, side_report
from bisect_cli.report.build.summary import rounding_cause, shared_fault, summary
from bisect_cli.report.build.towers import tower_coverage, tower_notes
from bisect_cli.report.model import Impact, Report, Sides
from bisect_cli.report.text import place_of
from bisect_hooks.core.names import shown as shown_name
from bisect_hooks.core.releases import RELEASE

MOST_LISTED = 8  # costs, and operations near overflow


def write_report(outcome: Outcome) -> Report:
    passes, evidence, decision = outcome.passes, outcome.evidence, outcome.decision
    requests, top1 = request_reports(passes, outcome.survey)
    generation = generation_differences(passes)
    findings = [as_reported(fault.finding) for fault in outcome.faults]
    first = findings[0] if findings else None
    sentence, rounding = summary(outcome), rounding_cause(outcome)
    lines = passes.work.lines
    shown = next((line for line in lines if first and line.number == first.request), lines[0])
    costs = sorted(evidence.costs, key=lambda cost: (-(cost.kl or 0), -(cost.error or 0)))
    return Report(
        verdict=decision.verdict,
        summary=sentence,
        error=error_of(decision.verdict, sentence),
        first=first,
        causes=first.causes if first else [rounding] if rounding else [],
        findings=findings,
        failures=failures(outcome),
        shared_fault=shared_fault(outcome),
        confirmation=list(outcome.confirmation),
        impact=Impact(
            kl=decision.kl,
            top1_agreement=top1,
            max_kl=decision.max_kl,
            costs=costs[:MOST_LISTED],
            costliest=outcome.costliest,
        ),
        coverage=tower_coverage(coverage(outcome), evidence.towers),
        not_checked=[
            *left_out(outcome, generation),
            *tower_notes(evidence.towers, passes.b.live),
            *not_checked(outcome),
        ],
        warnings=[*outcome.warnings, *_warnings(outcome), *unmatched_names(outcome)],
        headroom=_least([*evidence.headroom, *outcome.headroom]),
        differences=[*differences(passes.a, passes.b, passes.alone), *generation],
        sides=Sides(a=side_report(passes.a), b=side_report(passes.b)),
        requests=requests,
        map=error_map(evidence, shown.number, len(shown.prompt)),
        hardware=hardware(),
    )


def as_reported(finding: Finding) -> Finding:
    """A part of a tensor, such as `attn_out:projection`, goes by the name of the whole."""
    return finding.model_copy(update={"tensor": shown_name(finding.tensor)})


def _warnings(outcome: Outcome) -> list[Note]:
    notes = [note for note in engines_notes(outcome) if note.kind == RELEASE]
    if found := outcome.shared:
        size = "not finite" if found.error is None else f"error {found.error:.2g}"
        what = (
            "A makes an error that B's rounding hides" if found.side == "a" else "A and B make the same error"
        )
        message = (
            f"{what}, compared with {outcome.referee.name or 'what was written'}: first at {place_of(found)} "
            f"({size}). That is no difference between them, but both may be wrong."
        )
        notes.append(Note(kind="referee", message=message))
    a, b = outcome.passes.a, outcome.passes.b
    if "dtype" not in a.settings and b.settings.get("dtype") == a.description.dtype != "float32":
        message = (
            f"A chose {a.description.dtype} too, by itself. For a full-precision A, add -a dtype=float32."
        )
        notes.append(Note(kind="dtype", message=message))
    if flips := outcome.evidence.expert_flips:
        message = f"The sides chose different experts in {flips} rows; each was judged on its own choice."
        notes.append(Note(kind="experts", message=message))
    return notes


def _least(headroom: list[Headroom]) -> list[Headroom]:
    """The worst layer of each operation, or one norm's thirty layers would fill the list."""
    least: dict[tuple[str, ...], Headroom] = {}
    for entry in sorted(headroom, key=lambda entry: entry.headroom or 0):
        least.setdefault((entry.side, entry.tensor, entry.what), entry)
    return list(least.values())[:MOST_LISTED]
