"""Runs a trial through a whole comparison, and scores the report."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.accuracy import baselines, suites
from benchmarks.accuracy.context import Context, trusted
from benchmarks.accuracy.local import LocalPool
from benchmarks.accuracy.trial import Result, Trial, Truth
from bisect_cli.case.types import Case, Side
from bisect_cli.compare import compare_in
from bisect_cli.judge.outputs import kl
from bisect_cli.judge.recorded import Recorded
from bisect_cli.recording.requests import work_for, work_of
from bisect_cli.report.model import Report
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.names import CACHES
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import UNWATCHED

_healthy_reports: dict[str, Report] = {}


def run_suite(name: str, context: Context, pool: LocalPool, match: str = "") -> Iterator[Result]:
    for trial in suites.load(name).trials(context):
        if match in f"{trial.kind}: {trial.name}":
            yield run_trial(name, trial, pool)


def run_trial(suite: str, trial: Trial, pool: LocalPool) -> Result:
    started = time.monotonic()
    result = Result(suite, trial.name, trial.kind, trial.format, trial.size)
    pool.begin(trial.tamper)
    if not trial.judged:
        return replace(
            result, right=True, kl=_kl_by_prompt(trial.case, pool), seconds=time.monotonic() - started
        )
    try:
        run = trial.runner or partial(compare_in, confirming=trial.confirming)
        report = run(pool, trial.case)
    except Exception as error:  # whatever goes wrong, the user gets no verdict, and that is a miss
        report = Report(verdict="inconclusive", summary=f"{type(error).__name__}: {error}")
    truth = trial.truth() if callable(trial.truth) else trial.truth
    if trial.healthy and report.map:
        excess = _excess(report, trial.healthy, truth.faults[0][0].layer, pool)
        truth = replace(truth, counts=excess > 3, excess=excess)
    result = score(result, report, truth)
    if trial.scorer:
        result = trial.scorer(result, report)
    if trial.baselines and {"a", "b"} <= set(pool.watched):
        result = replace(result, baselines=_baselines(trial.case, truth, pool), narrowest=_narrowest(trial))
    return replace(result, seconds=time.monotonic() - started)


def score(result: Result, report: Report, truth: Truth) -> Result:
    """An inconclusive report is a miss, for a healthy pair too."""
    said = " ".join([report.summary, *(f"[{cause.kind}]" for cause in report.causes)])
    result = replace(result, faulty=bool(truth.faults), counts=truth.counts, excess=truth.excess)
    result = replace(result, verdict=report.verdict, said=said, referee=report.coverage.referee)
    if not truth.faults:
        rounds_apart = truth.may_round_apart and report.verdict == "diverge" and report.first is None
        return replace(result, right=report.verdict == "agree" or rounds_apart)
    first, places = report.first, [place for fault in truth.faults for place in fault]
    place = next((place for place in places if first and place.holds(first)), None)
    kinds = {cause.kind for cause in report.causes}
    if first is None or place is None:  # a miss earns no right cause, but may still state a wrong one
        return result if any(kinds <= set(p.causes) for p in places) else replace(result, cause="wrong")
    return replace(
        result,
        right=all(any(p.holds(found) for p in fault for found in report.findings) for fault in truth.faults),
        late=place.onset is not None and (first.position or 0) > place.onset,
        cause="none" if not kinds else "right" if kinds <= set(place.causes) else "wrong",
        extra=sum(not any(p.holds(found) for p in places) for found in report.findings),
    )


def _excess(report: Report, healthy: Case, layer: int | None, pool: LocalPool) -> float:
    """The most by which the fault multiplies the error of one of its layer's tensors."""

    def errors(report: Report) -> dict[str, float]:
        layers = [each for each in report.map.layers if each.layer == layer] if report.map else []
        return {t.tensor: np.inf if t.error is None else t.error for each in layers for t in each.tensors}

    if repr(healthy) not in _healthy_reports:
        _healthy_reports[repr(healthy)] = compare_in(pool, healthy, confirming=False)
    honest = errors(_healthy_reports[repr(healthy)])
    least = (
        roundoff(healthy.b.settings["dtype"]) / 2
    )  # a point that was only an alias has no error of its own
    return max(error / max(honest.get(tensor, 0.0), least) for tensor, error in errors(report).items())


def _baselines(case: Case, truth: Truth, pool: LocalPool) -> dict[str, list[float]]:
    """They are let off lightly: the layer and tensor of one fault will do, and `attn` for its cache."""
    a, b = pool.watched["a"], pool.watched["b"]
    twin = pool.runner(twin_of(case)).record(Job(work_of(a, None).following(a), a.manifest.watch))
    places = {(p.layer, tensor) for fault in truth.faults for p in fault for tensor in p.tensors or ()}
    places |= {(layer, "attn") for layer, tensor in places if tensor in CACHES}
    right = places if truth.faults else {None}
    return {
        variant: [limit for limit in baselines.LIMITS if blamed.get(limit) in right]
        for variant, blamed in baselines.blame(a, b, twin).items()
    }


def twin_of(case: Case) -> Side:
    """A's model, healthy, in B's number formats. Those that only jax has make it B itself, without the fault."""
    b = case.b.settings
    if b["engine"] == "jax" and b.keys() & {"quantize", "cache_dtype", "norm_dtype"}:
        return Side("twin", {key: value for key, value in b.items() if key != "patch"})
    formats = {key: b[key] for key in ("dtype", "autocast") if key in b}
    return Side("twin", trusted(case.a.settings["model"]) | formats)


def _narrowest(trial: Trial) -> str:
    settings = trial.case.b.settings
    return next((settings[key] for key in ("cache_dtype", "autocast") if key in settings), trial.format)


def _kl_by_prompt(case: Case, pool: LocalPool) -> tuple[float, ...]:
    a, b = pool.runner(case.a), pool.runner(case.b)
    work = work_for(case.prompts, a.encode([p.text for p in case.prompts]), case.options.steps)
    leader = a.record(Job(work.requests, UNWATCHED))
    traces, means = (leader, b.record(Job(work.following(leader), UNWATCHED))), []
    for line in work.lines:
        first, second = (Recorded(t, line, work.requests[0].steps).choices.logits for t in traces)
        means.append(float(np.mean([kl(first[step], second[step]) for step in first])))
    return tuple(means)
