"""Puts an outcome into the report, and its verdict into one sentence."""

from __future__ import annotations

import json
import os
import platform

from bisect_cli.judge.outputs import DEFAULT_MAX_KL
from bisect_cli.pipeline.coverage import coverage, not_checked, shortfall
from bisect_cli.pipeline.differences import differences
from bisect_cli.pipeline.error_map import error_map
from bisect_cli.pipeline.examine import plain_rule
from bisect_cli.pipeline.outcome import Outcome
from bisect_cli.pipeline.outputs import request_reports
from bisect_cli.pipeline.sources import Source
from bisect_cli.report.findings import place_of
from bisect_cli.report.model import (
    Cause,
    Error,
    Finding,
    Headroom,
    Impact,
    Note,
    Report,
    SideReport,
    Sides,
    Verdict,
)
from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.names import matches

MOST_LISTED = 8  # costs, and operations near overflow


def write_report(outcome: Outcome) -> Report:
    passes, evidence, options = outcome.passes, outcome.evidence, outcome.case.options
    requests, kl, top1 = request_reports(passes, outcome.traces, outcome.own)
    findings = [fault.finding for fault in outcome.faults]
    first = findings[0] if findings else None
    max_kl = DEFAULT_MAX_KL if options.max_kl is None else options.max_kl
    verdict, summary, causes = _verdict(outcome, first, kl, max_kl)
    lines = {line.number: line for line in passes.work.lines}
    shown = lines.get(first.request if first else -1, passes.work.lines[0])
    costs = sorted(evidence.costs, key=lambda cost: -(cost.error or 0))
    return Report(
        verdict=verdict,
        summary=summary,
        error=Error(message=summary.removeprefix("NO VERDICT: ")) if verdict == "inconclusive" else None,
        first=first,
        causes=causes,
        findings=findings,
        confirmation=list(outcome.confirmation),
        impact=Impact(kl=kl, top1_agreement=top1, max_kl=max_kl, costs=costs[:MOST_LISTED]),
        coverage=coverage(outcome),
        not_checked=not_checked(outcome),
        warnings=[*outcome.warnings, *_warnings(outcome)],
        headroom=_least(evidence.headroom),
        differences=differences(passes.a, passes.b, passes.alone),
        sides=Sides(a=_side(passes.a), b=_side(passes.b)),
        requests=requests,
        map=error_map(evidence, shown.number, len(shown.prompt)),
        hardware=f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
    )


def _verdict(
    outcome: Outcome, first: Finding | None, kl: float | None, max_kl: float
) -> tuple[Verdict, str, list[Cause]]:
    passes, options = outcome.passes, outcome.case.options
    if first is not None:
        return "diverge", _diverges(first, len(passes.all.lines) > 1), first.causes
    why = shortfall(outcome)
    if kl is not None and kl > max_kl:
        # What was ignored or never compared may hold a fault, and then rounding is not the cause.
        causes = [] if why or _ignored(outcome) else [_rounding(outcome, kl)]
        found = "" if causes and _replayed(outcome) else " found"
        return (
            "diverge",
            f"DIVERGES with no faulty operation{found}: KL {kl:.3g} is above the limit of {max_kl:.3g}",
            causes,
        )
    if why:
        return (
            "inconclusive",
            f"NO VERDICT: no fault was found, but {why}{'' if why.endswith('?') else '.'}",
            [],
        )
    # As described after the run: some engines learn their format only from the tensors that they see.
    ran = (trace.manifest.description for trace in (outcome.traces.a, outcome.traces.b))
    a, b = (f"{description.engine} in {description.dtype}" for description in ran)
    who = f"{b}'s cached decode and {a}'s cache-free pass" if passes.alone else f"A ({a}) and B ({b})"
    how = "differ only by rounding" if _replayed(outcome) else "show no jump in error"
    if plain_rule(options):
        how = "are within the given tolerance"
    return "agree", f"AGREES: {who} {how}{', apart from what is ignored' if _ignored(outcome) else ''}", []


def _replayed(outcome: Outcome) -> bool:
    return outcome.referee.name is not None and not plain_rule(outcome.case.options)


def _ignored(outcome: Outcome) -> bool:
    sites = (site for sites in outcome.evidence.compared.values() for site in sites)
    return any(matches(outcome.case.options.ignore, *site) for site in sites)


def _rounding(outcome: Outcome, kl: float) -> Cause:
    traces = outcome.traces.a, outcome.traces.b
    formats = {weight.format for trace in traces for weight in trace.manifest.weights.values()}
    quantised = any(map(integer_format, formats | outcome.evidence.cache_formats))
    evidence = (
        f"Every operation is as exact as its format allows, yet the KL between the sides is {kl:.3g} nats."
    )
    if not _replayed(outcome):
        evidence = (
            f"No tensor is past its limit, yet the KL between the sides is {kl:.3g} nats. "
            "No operation was replayed, so a small fault is not ruled out."
        )
    return Cause(
        kind="quantization" if quantised else "precision",
        evidence=evidence,
        advice="Use a wider format, first where it costs most; or raise --max-kl.",
    )


def _diverges(first: Finding, several: bool) -> str:
    request = f"request {first.request}, " if several else ""
    side = {"a": "; A is the wrong side", "both": "; both sides are wrong"}.get(first.side or "", "")
    if first.stage == "tokens":
        where = "on a built-in text" if first.position is None else f"at {request}position {first.position}"
        return f"DIVERGES {where}: the sides tokenize it differently"
    if first.stage == "sampling":
        return f"DIVERGES at {request}step {first.step}: the logits agree, but the sampling does not{side}"
    place = place_of(first)
    error = (
        "not finite"
        if first.error is None
        else f"error {first.error:.2g}, allowed {first.threshold or 0:.2g}"
    )
    if first.stage == "weights":
        error = "another shape, or not finite" if first.error is None else error
        return f"DIVERGES at the weight of {place}: {error}{side}"
    token = "" if first.token is None else f" {json.dumps(first.token, ensure_ascii=False)}"
    stage = "prefill" if first.stage == "prefill" else f"decode step {first.step}"
    return f"DIVERGES at {request}{place}, position {first.position}{token} ({stage}): {error}{side}"


def _warnings(outcome: Outcome) -> list[Note]:
    notes = []
    for fault in outcome.evidence.shared.ordered()[:1]:
        found = fault.finding
        place = place_of(found)
        who = "Both sides are" if found.side != "a" else "A is"
        why = "in the same way" if found.side != "a" else "by less than B's rounding"
        size = "not finite" if found.error is None else f"error {found.error:.2g}"
        message = (
            f"{who} off from {outcome.referee.name or 'what was written'} {why}, first at {place} ({size}). "
            "That is no difference between them, but A may be wrong too."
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


def _side(source: Source) -> SideReport:
    description = source.description
    return SideReport(
        settings=dict(source.settings),
        versions=description.versions,
        loaded={"engine": description.engine, "dtype": description.dtype, **description.settings},
        device=description.device,
        trace=None if source.live else str(source.side.trace),
    )
