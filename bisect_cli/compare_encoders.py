"""One comparison of a model with no decoder: a few requests at a time, each in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bisect_cli.case.types import Case
from bisect_cli.errors import NoVerdict
from bisect_cli.explain import witness
from bisect_cli.explain.encoder_outcome import EncoderOutcome
from bisect_cli.explain.encoder_outputs import (
    changed_by_watching,
    other_shape,
    output_of,
    swapped_labels,
    unlike_inputs,
)
from bisect_cli.explain.findings import tokenizer_faults
from bisect_cli.explain.inputs import STAGE
from bisect_cli.explain.towers import with_tower_faults
from bisect_cli.judge.encoders import LEAST_COSINE, Result, result_of
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.outputs import DEFAULT_MAX_KL
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.towers import TowerEvidence, is_named, merged
from bisect_cli.judge.verdict import Decision, Gap
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.related import require_common_weights
from bisect_cli.recording.sources import Sources
from bisect_cli.referee.choice import choose_referee, prepared
from bisect_cli.referee.examine import plain_rule
from bisect_cli.referee.interface import Referee
from bisect_cli.referee.match_towers import match_towers
from bisect_cli.referee.towers import examine_towers
from bisect_cli.report.build.encoders import write_encoder_report
from bisect_cli.report.model import Report
from bisect_hooks.core.names import matches

AT_ONCE, ROWS_AT_ONCE = 8, 2048  # requests and tokens in one pass


def compare_encoders(sources: Sources, passes: Passes, case: Case) -> Report:
    a, b, options = passes.a, passes.b, case.options
    if "text" in (a.description.gives, b.description.gives):
        raise NoVerdict(
            "A and B are different models: one has a decoder, and the other has none. "
            "Compare two configurations or conversions of one model.",
            refused=True,
        )
    referee: Referee | None = None
    evidence, results, warnings, done = TowerEvidence(), {}, [], 0
    unlike: set[str] = set()  # inputs that may be why the outputs differ
    for work in passes.all.split(AT_ONCE, ROWS_AT_ONCE):
        passes.progress("Checking the layers", done / len(passes.all.lines))
        part, done = passes.part(work), done + len(work.lines)
        traces = part.record()
        if referee is None:
            require_common_weights(traces.a.manifest, traces.b.manifest)
            referee = choose_referee(sources, a, b, traces.a, options.referee)
            if referee.name:
                a.rename(match_towers(traces.a, traces.b, referee), traces.a)
            b.rename(match_towers(traces.b, traces.a, referee), traces.b)
        lines = [line for line in work.lines if _has_same_prompt(traces, line)]
        if not plain_rule(options):
            referee = prepared(referee, part, traces)
        found = examine_towers(part, traces, lines, referee, options)
        ran = traces.a.manifest.description, traces.b.manifest.description
        for line in lines:
            of_a, of_b = output_of(traces.a, line), output_of(traces.b, line)
            if of_a and of_b and of_a.values.shape == of_b.values.shape:
                results[line.number] = result_of(ran[0].gives, of_a.values, of_b.values)
            elif of_a and of_b:
                found.faults.append(other_shape(line))
            for key in unlike_inputs(traces, line):
                patterns = {p for p in options.ignore for name in (STAGE, key) if matches([p], None, name)}
                found.ignored |= patterns
                if not patterns:
                    unlike.add(key)
        for fault, note in changed_by_watching(part, traces, lines):
            if not found.faults:
                found.faults.append(fault)
            warnings = [note]
        _add(evidence, found)
        part.discard(traces)

    assert referee is not None
    passes.progress("Testing causes", None)
    faults = with_tower_faults(tokenizer_faults(passes, options), evidence, passes)
    if not matches(options.ignore, None, "labels"):
        faults += swapped_labels(*ran)
    faults, shared, doubts = witness.review(
        faults, Evidence(towers=evidence), passes, referee, bool(options.referee)
    )
    decision = _decide(faults, evidence, list(results.values()), unlike, passes, case)
    return write_encoder_report(
        EncoderOutcome(
            case, passes, ran, referee, evidence, results, faults, decision, shared, warnings + doubts
        )
    )


def _has_same_prompt(traces: Traces, line: Line) -> bool:
    return all(t.request(line.request).sequences[line.sequence] == line.prompt for t in (traces.a, traces.b))


def _add(evidence: TowerEvidence, part: TowerEvidence) -> None:
    evidence.faults, evidence.shared = (
        merged(evidence.faults + part.faults),
        merged(evidence.shared + part.shared),
    )
    evidence.compared |= part.compared
    evidence.weights = part.weights
    evidence.sampled |= part.sampled
    evidence.unjudged |= part.unjudged
    evidence.ignored |= part.ignored


def _decide(
    faults: Sequence[Fault],
    evidence: TowerEvidence,
    results: Sequence[Result],
    unlike: set[str],
    passes: Passes,
    case: Case,
) -> Decision:
    options = case.options
    divergences = [result.kl for result in results if result.kl is not None]
    max_kl = DEFAULT_MAX_KL if options.max_kl is None else options.max_kl
    decision = Decision("diverge", float(np.mean(divergences)) if divergences else None, max_kl)
    if faults:
        return decision
    judged = [point for point in evidence.compared.values() if not is_named(options.ignore, point)]
    unknown = [
        pattern for pattern in options.require if not any(is_named([pattern], point) for point in judged)
    ]
    gap = None
    if len(results) < len(passes.all.lines):
        gap = Gap("prompts")
    elif unlike:
        gap = Gap("inputs", tensor=min(unlike))
    elif evidence.unjudged or all(point.layer is None for point in evidence.compared.values()):
        gap = Gap("towers")
    elif not judged:
        gap = Gap("all ignored")
    elif unknown:
        gap = Gap("required", tensor=unknown[0])
    decision = replace(decision, gap=gap, ignored=bool(evidence.ignored))
    cosines = [result.cosine for result in results if result.cosine is not None]
    if (decision.kl or 0) > max_kl or min(cosines, default=1) < LEAST_COSINE:
        return replace(decision, rounding=None if gap or decision.ignored else "precision")
    return replace(decision, verdict="inconclusive" if gap else "agree")
