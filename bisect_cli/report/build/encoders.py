"""The report on a model with no decoder."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_cli.explain.differences import differences
from bisect_cli.explain.encoder_outcome import EncoderOutcome
from bisect_cli.judge.encoders import LEAST_COSINE, same_order
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.outputs import log_softmax
from bisect_cli.judge.results import Cause, Difference, Letter, Note
from bisect_cli.report.build.not_checked import ignored_patterns, not_replayed, notes_of
from bisect_cli.report.build.parts import error_of, hardware, side_report, unused_fields
from bisect_cli.report.build.summary import agreement, diverges, gap_in_words, share_of_model, was_replayed
from bisect_cli.report.build.towers import tower_coverage, tower_notes
from bisect_cli.report.model import Coverage, Generation, Impact, Report, RequestReport, Sides
from bisect_cli.report.text import place_of
from bisect_hooks.core.types import Description, Unrun

_VALUES_SHOWN = 4


def write_encoder_report(outcome: EncoderOutcome) -> Report:
    passes, decision, gives = outcome.passes, outcome.decision, outcome.ran[0].gives
    findings, results = [fault.finding for fault in outcome.faults], list(outcome.results.values())
    first, labels = next(iter(findings), None), [r.same_label for r in results if r.same_label is not None]
    impact = Impact(
        kl=decision.kl,
        max_kl=None if decision.kl is None else decision.max_kl,
        top1_agreement=float(np.mean(labels)) if labels else None,
        cosine=min((result.cosine for result in results if result.cosine is not None), default=None),
        same_order=same_order(gives, results),
    )
    sentence = _summary(outcome, impact)
    coverage = Coverage(depth="layers", referee=outcome.referee.name if was_replayed(outcome) else None)
    alone = [Difference(kind="setting", key="batch", a="each text alone", b="as given")]
    return Report(
        verdict=decision.verdict,
        summary=sentence,
        error=error_of(decision.verdict, sentence),
        output=gives,
        first=first,
        causes=first.causes if first else _rounding(outcome),
        findings=findings,
        shared_fault=outcome.shared,
        impact=impact,
        coverage=tower_coverage(coverage, outcome.evidence),
        not_checked=list(_not_checked(outcome)),
        warnings=list(outcome.warnings),
        differences=alone if passes.alone else differences(passes.a, passes.b, False),
        sides=Sides(a=side_report(passes.a), b=side_report(passes.b)),
        requests=[
            RequestReport(
                token_ids=list(line.prompt),
                a=_said(outcome, line.number, "a"),
                b=_said(outcome, line.number, "b"),
                files=passes.prompts[line.number].file_names,
                batch=line.batch,
                series=line.series,
            )
            for line in passes.all.lines
        ],
        hardware=hardware(),
    )


def _summary(outcome: EncoderOutcome, impact: Impact) -> str:
    decision = outcome.decision
    if outcome.faults:
        return diverges(outcome.faults[0].finding, len(outcome.passes.all.lines) > 1)
    if decision.verdict == "diverge":
        why = f"the cosine between the outputs is {impact.cosine or 0:.3g}, under the limit of {LEAST_COSINE}"
        if decision.kl is not None:
            why = f"KL {decision.kl:.3g} is above the limit of {decision.max_kl:.3g}"
        return f"DIVERGES with no faulty operation found: {why}"
    if decision.gap:
        return f"NO VERDICT: no fault was found, but {gap_in_words(decision.gap, Evidence())}"
    a, b = (f"{description.engine} in {description.dtype}" for description in outcome.ran)
    who = f"A ({a}) and B ({b})"
    if outcome.passes.alone:
        batched = any(line.batch for line in outcome.passes.all.lines)
        who = f"{b}'s padded batches and each text alone" if batched else f"two runs of {b}"
    caveats = [f"{share_of_model(parts)} was not seen"] if (parts := _unrun(outcome)) else []
    if impact.same_order is False:
        caveats.append("the results come in another order")
    if found := outcome.shared:
        caveats.append(
            f"A and B make the same error, compared with {outcome.referee.name}, at {place_of(found)}"
        )
    return agreement(outcome, who, caveats)


def _unrun(outcome: EncoderOutcome) -> list[Unrun]:
    parts = {part.name: part for side in outcome.ran if side.files for part in side.files.unrun}
    return sorted(parts.values(), key=lambda part: -part.share)


def _rounding(outcome: EncoderOutcome) -> list[Cause]:
    if outcome.decision.rounding is None:
        return []
    evidence = "No tensor is past its allowance, yet the outputs are far apart."
    return [Cause(kind=outcome.decision.rounding, evidence=evidence, advice="Use a wider format.")]


def _not_checked(outcome: EncoderOutcome) -> Iterator[Note]:
    passes, options = outcome.passes, outcome.case.options
    if not passes.alone:
        yield from notes_of("A", outcome.ran[0])
    yield from notes_of("B", outcome.ran[1])
    if options.steps is not None:
        yield Note(kind="steps", message="The model has no decoder, so --steps was passed over.")
    yield from unused_fields(passes.prompts)
    yield from tower_notes(outcome.evidence, passes.b.live)
    yield from not_replayed(outcome)
    if not outcome.evidence.weights:
        yield Note(kind="weights", message="B's weights were not compared.")
    elif (lone := sum(len(op.weights) for op in outcome.ran[1].operations) - outcome.evidence.weights) > 0:
        message = (
            f"{lone:,} of B's weights had no partner of their own, and were judged only by what they make."
        )
        yield Note(kind="weights", message=message)
    if len(passes.all.lines) > 1 and not any(
        line.batch or passes.prompts[line.number].media for line in passes.all.lines
    ):
        message = (
            "Each text ran alone, so no padding was checked. Give requests the same `batch` in --prompts."
        )
        yield Note(kind="batch", message=message)
    stages = [(None, "tokens"), (None, "inputs"), (None, "labels")]
    yield from ignored_patterns(options.ignore, stages, outcome.evidence.ignored)


def _said(outcome: EncoderOutcome, number: int, side: Letter) -> Generation:
    ids = outcome.passes.own_ids(side)
    prompt = list(ids[number] if ids else outcome.passes.all.lines[number].prompt)
    if (result := outcome.results.get(number)) is None:
        return Generation(token_ids=prompt)
    return Generation(
        text=in_words((result.a if side == "a" else result.b)[0], outcome.ran[0]), token_ids=prompt
    )


def in_words(row: np.ndarray, model: Description) -> str:
    if model.gives == "label" and np.isfinite(row).all():
        best = int(row.argmax())
        name = model.labels[best] if best < len(model.labels) else f"label {best}"
        return f"{name} ({np.exp(log_softmax(row)[best]):.0%})"
    if model.gives == "score":
        return f"score {row[0]:.4g}"
    values = ", ".join(f"{value:.3f}" for value in row[:_VALUES_SHOWN])
    return f"[{values}{', ...' if len(row) > _VALUES_SHOWN else ''}]"
