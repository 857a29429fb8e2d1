"""One comparison, from a case to its report: record, choose rows, replay, judge, explain, confirm."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from threadpoolctl import threadpool_limits

from bisect_cli.case.addresses import shows_tensors
from bisect_cli.case.lending import with_lenders
from bisect_cli.case.types import Case, Options
from bisect_cli.compare_encoders import compare_encoders
from bisect_cli.errors import CaseError
from bisect_cli.explain import compilation, confirm, costs, disturbance, line, overflow, rounding, witness
from bisect_cli.explain.findings import conclude
from bisect_cli.explain.inputs import compare_inputs
from bisect_cli.explain.outcome import Outcome
from bisect_cli.explain.survey import Survey
from bisect_cli.explain.towers import with_tower_faults
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.outputs import DEFAULT_MAX_KL
from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.verdict import Demands, decide
from bisect_cli.progress import Progress, silent
from bisect_cli.recording import symptom, zoom
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.plan import planned_sources
from bisect_cli.recording.related import require_common_weights, require_whole_checkpoint
from bisect_cli.recording.sources import for_prompts
from bisect_cli.referee.choice import choose_referee, prepared
from bisect_cli.referee.examine import examine, plain_rule
from bisect_cli.referee.interface import Referee
from bisect_cli.referee.match import match
from bisect_cli.referee.towers import examine_towers
from bisect_cli.report.build.inputs import inputs_report
from bisect_cli.report.build.plan import dry_run
from bisect_cli.report.build.report import write_report
from bisect_cli.report.model import Report
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.trace import Trace

Inspect = Callable[[Outcome], None]  # called while the outcome's traces still exist


def compare(case: Case, progress: Progress = silent, inspect: Inspect | None = None) -> Report:
    if case.options.dry_run:
        return dry_run(case)
    with Pool(case.options.cache, case.options.timeout, progress) as pool:
        # The suspect always runs anew: a fault that comes and goes must not be answered from the store.
        return compare_in(pool, case, progress, rerun_b=True, inspect=inspect)


def compare_in(
    pool: Pool,
    case: Case,
    progress: Progress = silent,
    rerun_b: bool = False,
    confirming: bool = True,
    inspect: Inspect | None = None,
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
    case = with_lenders(case)
    recorded = [Trace(side.trace) for side in (case.a, case.b) if side.trace]
    options, sources = case.options, planned_sources(pool, case)
    a = sources.add(for_prompts(case.a, case.prompts, recorded))
    b = sources.add(for_prompts(case.b, case.prompts, recorded), fresh=rerun_b)
    for source in () if sources.in_turn else (a, b):
        if source.live:
            source.runner.start()

    passes = Passes(a, b, case, progress)
    passes.prepare()
    require_whole_checkpoint(a.description)
    inputs = compare_inputs(passes, options)
    if inputs.faults:
        return inputs_report(passes, inputs)
    if a.description.gives != "text" or b.description.gives != "text":
        report = compare_encoders(sources, passes, case)
        return report.model_copy(update={"warnings": [*report.warnings, *inputs.notes]})
    survey = Survey(passes, options, sources.in_turn)
    survey.sift()
    traces = passes.record()
    require_common_weights(traces.a.manifest, traces.b.manifest)
    referee = choose_referee(sources, a, b, traces.a, options.referee)
    a.rename(match(traces.a, referee), traces.a)
    b.rename(match(traces.b, referee), traces.b)

    def look(traces: Traces, passes: Passes = passes) -> tuple[Traces, list[Pair], Evidence]:
        nonlocal referee
        pairs = passes.pairs(traces)
        if pairs and not plain_rule(options):
            referee = prepared(referee, passes, traces)
        sources.make_way()
        with _blas_threads():
            evidence = examine(a, b, pairs, referee, options, passes.progress) if pairs else Evidence()
            evidence.towers = examine_towers(passes, traces, [p.b.line for p in pairs], referee, options)
        return traces, pairs, evidence

    traces, pairs, evidence = look(traces)
    if survey.examine_the_rest(pairs, evidence, look, after_fault=confirming):
        traces, pairs, evidence = look(passes.record())
    if evidence.towers.suspect_tiles and not evidence.towers.faults and b.live:
        passes.tiles = evidence.towers.suspect_tiles
        traces, pairs, evidence = look(passes.record())
    rows: set[int] = set()
    more = zoom.rows_worth_a_look(pairs, evidence, first_round=True)
    replayed = bool(referee.name) and not plain_rule(options)  # then B's rows are judged without A's
    for _ in range(zoom.ROUNDS if b.live and (a.live or replayed) else 0):
        if not more:
            break
        rows |= more
        closer_traces, closer_pairs, closer = look(
            passes.record(
                also=rows, both=bool(evidence.faults or evidence.shared or evidence.suspects.get("a"))
            )
        )
        if evidence.faults and not closer.faults:
            break  # a fault that comes and goes: keep the run that showed it
        traces, pairs, evidence = closer_traces, closer_pairs, closer
        more = zoom.rows_worth_a_look(pairs, evidence, first_round=False) - rows

    if not a.live and not evidence.faults:
        more |= rows  # B is right where the sketches part, so A may not be
    survey.take_answers(pairs)
    survey.take_evidence(pairs, evidence)
    with _blas_threads():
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
    demands = replace(_demands(options, passes, traces, referee, more), failed=survey.failing)
    decision = decide(faults, evidence, pairs, survey.answers.values(), demands)
    outcome = Outcome(
        case,
        passes,
        traces,
        survey,
        pairs,
        referee,
        evidence,
        faults,
        decision,
        compiled.notes + warnings + doubts + inputs.notes,
        more,
        shared,
        headroom=overflow.headroom_of(peaks),
    )
    if confirming and not faults:
        evidence.costs = costs.with_kl(passes, pairs, evidence)
    if confirming and decision.rounding and not evidence.added_errors:
        outcome = replace(outcome, costliest=rounding.costliest(passes, traces, survey.answers))
    if confirming and faults and not evidence.towers.faults:
        outcome = replace(outcome, confirmation=confirm.trials(sources, passes, traces, referee, faults))
        outcome = replace(outcome, faults=line.with_lines(sources, passes, traces, referee, faults))
    if inspect:
        inspect(outcome)
    return write_report(outcome)


def _demands(options: Options, passes: Passes, traces: Traces, referee: Referee, rows: set[int]) -> Demands:
    spec = referee.spec or passes.b.description.spec
    return Demands(
        requests=len(passes.work.lines),
        layers=len(spec.layers) if spec else max((*traces.a.layers(), *traces.b.layers(), 0)) + 1,
        max_kl=DEFAULT_MAX_KL if options.max_kl is None else options.max_kl,
        ignore=options.ignore,
        require=options.require,
        rows=rows,
        cache_free=passes.alone,
    )


def _blas_threads() -> threadpool_limits:
    """A replay is many small products, between which further threads mostly spin."""
    return threadpool_limits(max((os.cpu_count() or 1) // 4, 1), "blas")
