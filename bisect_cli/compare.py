"""One comparison, from a case to its report: record, choose rows, replay, judge, explain, confirm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from bisect_cli.case.addresses import shows_tensors
from bisect_cli.case.launch import can_use_ranks, require_one_process
from bisect_cli.case.lending import with_lenders
from bisect_cli.case.types import Case, Options
from bisect_cli.compare_encoders import compare_encoders
from bisect_cli.errors import CaseError
from bisect_cli.explain import compilation, confirm, costs, disturbance, line, overflow, rounding, witness
from bisect_cli.explain.examination import Examination, few_blas_threads, matched_referee
from bisect_cli.explain.findings import conclude
from bisect_cli.explain.inputs import RESAMPLED, compare_inputs
from bisect_cli.explain.lone_inputs import with_lone_inputs
from bisect_cli.explain.outcome import Outcome
from bisect_cli.explain.survey import Survey
from bisect_cli.explain.towers import with_tower_faults
from bisect_cli.judge.outputs import kl_limit
from bisect_cli.judge.verdict import Demands, decide
from bisect_cli.progress import Progress, silent
from bisect_cli.recording import symptom
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.plan import planned_sources
from bisect_cli.recording.ranks import leading
from bisect_cli.recording.related import require_whole_checkpoint
from bisect_cli.recording.resuming import resumable
from bisect_cli.recording.sources import Sources
from bisect_cli.referee.examine import layer_count
from bisect_cli.referee.interface import Referee
from bisect_cli.report.build.inputs import inputs_report
from bisect_cli.report.build.plan import dry_run
from bisect_cli.report.build.report import write_report
from bisect_cli.report.model import Report
from bisect_cli.workers.pool import Pool

Inspect = Callable[[Outcome], None]  # called while the outcome's traces still exist


def compare(case: Case, progress: Progress = silent, inspect: Inspect | None = None) -> Report:
    if case.options.dry_run:
        return dry_run(case)
    with Pool(case.options.cache, case.options.timeout, progress) as pool:
        # The suspect always runs anew: a fault that comes and goes must not be answered from the store.
        return compare_in(pool, case, progress, rerun_b=True, inspect=inspect, on_ranks=can_use_ranks(case))


def compare_in(
    pool: Pool,
    case: Case,
    progress: Progress = silent,
    rerun_b: bool = False,
    confirming: bool = True,
    inspect: Inspect | None = None,
    on_ranks: bool = False,
) -> Report:
    """For callers that make many comparisons, and keep the workers alive between them."""
    if not (shows_tensors(case.a) and shows_tensors(case.b)):
        # Late: no other run needs an HTTP client.
        from bisect_cli.compare_server.start import compare_server

        return compare_server(pool, case, progress)
    if case.a.settings and case.a.settings == case.b.settings and case.options.steps == 1:
        raise CaseError(
            "The sides are the same, and one step has no decode to check. Raise --steps, or set -b."
        )
    if not on_ranks:
        require_one_process(case)
    case = with_lenders(case)
    sources, a, b = planned_sources(pool, case, rerun_b)
    for source in (a, b):
        if source.live and not sources.in_turn:
            source.runner.start()
    passes = Passes(a, b, case, progress)
    if not on_ranks:
        return _compared(sources, passes, case, confirming, inspect)
    with leading(a, b, case) as other_ranks:
        report = _compared(sources, passes, case, confirming, inspect, other_ranks.copies)
        other_ranks.finish({finding.layer for finding in report.findings})
    return report


def _compared(
    sources: Sources,
    passes: Passes,
    case: Case,
    confirming: bool,
    inspect: Inspect | None,
    other_copies: Sequence[str] = (),
) -> Report:
    passes.prepare()
    require_whole_checkpoint(passes.a.description)
    inputs = compare_inputs(passes, case.options)
    if inputs.faults:
        return inputs_report(passes, inputs)
    if passes.a.description.gives != "text" or passes.b.description.gives != "text":
        report = compare_encoders(sources, passes, case)
        return report.model_copy(update={"warnings": [*report.warnings, *inputs.notes]})
    with resumable(sources, case, passes.progress, other_copies):
        outcome = with_lone_inputs(_judged(sources, passes, case, confirming), inputs)
        outcome = replace(outcome, warnings=[*outcome.warnings, *inputs.notes])
        if any(note.kind == RESAMPLED for note in inputs.notes):  # then a large KL need not be rounding's
            outcome = replace(outcome, decision=replace(outcome.decision, rounding=None))
        if confirming:
            outcome = _confirmed(sources, outcome)
    if inspect:
        inspect(outcome)
    return write_report(outcome)


def _judged(sources: Sources, passes: Passes, case: Case, confirming: bool) -> Outcome:
    options = case.options
    survey = Survey(passes, options, sources.in_turn)
    survey.sift()
    first = passes.record()
    examination = Examination(sources, passes, matched_referee(sources, passes, first, options), options)
    look = examination.look(first, passes)
    if survey.examine_the_rest(look, examination, after_fault=confirming):
        look = examination.look(passes.record(), passes)
    look, unseen_rows = examination.zoomed(look)

    traces, pairs, evidence, referee = look.traces, look.pairs, look.evidence, examination.referee
    survey.take_answers(pairs)
    survey.take_evidence(pairs, evidence)
    with few_blas_threads():
        faults = conclude(evidence, pairs, passes, referee, options, survey)
    faults = with_tower_faults(faults, evidence.towers, passes)
    faults, shared, doubts = witness.review(faults, evidence, passes, referee, options.referee is not None)
    own = symptom.own_outputs(passes, traces, needed=bool(faults))
    survey.take_own(own, passes.work.lines)
    compiled = compilation.check(passes, pairs, faults, survey, closely=confirming)
    faults, warnings = disturbance.check(passes, own, pairs, compiled.faults, compiled.sides)
    # A search's trials need no headroom, but are told apart by their causes.
    peaks = (
        overflow.operator_peaks(passes, traces, faults)
        if confirming or overflow.is_unexplained(faults)
        else {}
    )
    faults = overflow.with_overflow(faults, peaks)
    demands = replace(_demands(options, passes, traces, referee, unseen_rows), failed=survey.failing)
    decision = decide(faults, evidence, pairs, survey.answers.values(), demands)
    return Outcome(
        case,
        passes,
        traces,
        survey,
        pairs,
        referee,
        evidence,
        faults,
        decision,
        compiled.notes + warnings + doubts,
        unseen_rows,
        shared,
        headroom=overflow.headroom_of(peaks),
    )


def _confirmed(sources: Sources, outcome: Outcome) -> Outcome:
    """With what takes further runs: the culprit's effect and its line, or else where rounding costs most."""
    passes, traces, evidence, faults = outcome.passes, outcome.traces, outcome.evidence, outcome.faults
    if not faults:
        evidence.costs = costs.with_kl(passes, outcome.pairs, evidence)
    if outcome.decision.rounding and not evidence.added_errors:
        return replace(outcome, costliest=rounding.costliest(passes, traces, outcome.survey.answers))
    if not faults or evidence.towers.faults:
        return outcome
    return replace(
        outcome,
        confirmation=confirm.trials(sources, passes, traces, outcome.referee, faults),
        faults=line.with_lines(sources, passes, traces, outcome.referee, faults),
    )


def _demands(options: Options, passes: Passes, traces: Traces, referee: Referee, rows: set[int]) -> Demands:
    return Demands(
        requests=len(passes.work.lines),
        layers=max(layer_count(referee.spec or passes.b.description.spec, traces.a, traces.b), 1),
        max_kl=kl_limit(options.max_kl),
        ignore=options.ignore,
        require=options.require,
        rows=rows,
        cache_free=passes.alone,
    )
