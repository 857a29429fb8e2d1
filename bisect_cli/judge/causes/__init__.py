"""Why a tensor is wrong. A cause is reported only when it reproduces the side's tensor (see `docs/causes.md`)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bisect_cli.judge.causes.activation import activations
from bisect_cli.judge.causes.advice import with_flag
from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.cache import cache_faults, foreign_entry
from bisect_cli.judge.causes.config import loaded_otherwise, routings
from bisect_cli.judge.causes.layout import head_mappings, layouts
from bisect_cli.judge.causes.mask import masks
from bisect_cli.judge.causes.norm import norm_faults
from bisect_cli.judge.causes.overflow import overflows, score_overflows
from bisect_cli.judge.causes.precision import rounded_products, rounded_scores, roundings
from bisect_cli.judge.causes.rope import rotations
from bisect_cli.judge.causes.scale import attention_scales, factors
from bisect_cli.judge.causes.shape import shape
from bisect_cli.judge.causes.softcap import attention_caps, logit_caps
from bisect_cli.judge.causes.spans import span_faults
from bisect_cli.judge.causes.trial import Fit, Hypothesis, Trial
from bisect_cli.judge.causes.weights import weight_cause
from bisect_cli.judge.faults import Fault, Scene, WeightScene, with_causes
from bisect_cli.report.model import Cause, Difference, Finding


def explain(fault: Fault, differences: Sequence[Difference] = ()) -> Finding:
    """The finding with its causes, or else with the shape of its error. `differences` turn advice into flags."""
    found, scene = fault.finding, fault.scene
    who, other = {"a": ("A", "B"), "both": ("B", "the referee")}.get(found.side or "b", ("B", "A"))
    with np.errstate(all="ignore"):
        if isinstance(scene, WeightScene):
            return with_causes(found, weight_cause(scene, found, who))
        if scene is None or not scene.compared.failing.any():
            return found
        trial = Trial.of(scene.compared, _work(scene), who, other)
        fit, config = trial.best(_hypotheses(scene, trial)), trial.best(loaded_otherwise(scene, trial))
        if fit and config and fit.hypothesis.kind == "config":
            fit = None
        causes = [with_flag(_cause(f, trial), found, differences) for f in (fit, config) if f]
        if not causes and (foreign := foreign_entry(scene, trial)):
            causes = [foreign]
        return (
            with_causes(found, *causes) if causes else found.model_copy(update={"shape": shape(scene, trial)})
        )


def kind_of(fault: Fault) -> str | None:
    return next((cause.kind for cause in explain(fault).causes), None)


def _hypotheses(scene: Scene, trial: Trial) -> Iterator[Hypothesis]:
    """Of two that fit equally well the earlier wins, so those of one operation come before those of any tensor."""
    for kind in (
        overflows,
        cache_faults,
        rotations,
        norm_faults,
        activations,
        logit_caps,
        routings,
        span_faults,
    ):
        yield from kind(scene, trial)
    if attention := Attention.of(scene, trial):
        for of_attention in (
            score_overflows,
            rounded_scores,
            attention_caps,
            attention_scales,
            head_mappings,
        ):
            yield from of_attention(trial, attention)
        yield from masks(trial, attention, scene.prompt_length)
    for kind in (factors, layouts, rounded_products):
        yield from kind(scene, trial)
    yield from roundings(
        trial, f"{trial.who}'s {trial.rows.tensor}", scene.spec.head_dim if scene.spec else None
    )


def _work(scene: Scene) -> int:
    if scene.compared.tensor == "attn" and scene.spec and scene.keys:
        return scene.spec.heads * scene.keys.length
    return scene.compared.actual.shape[1]


def _cause(fit: Fit, trial: Trial) -> Cause:
    hypothesis = fit.hypothesis
    evidence = hypothesis.claim
    if not fit.everywhere and hypothesis.kind != "cache":
        step, position = trial.rows.steps[trial.first], trial.rows.positions[trial.first]
        evidence += (
            f" (not in every row: first {f'in decode step {step}' if step else f'at position {position:,}'})"
        )
    match = f"to within {fit.left:.1g}" if fit.left else "exactly"
    if np.isfinite(trial.rows.actual[trial.failing]).all():
        evidence += f". This reproduces {trial.who}'s tensor {match}."
    else:
        evidence += ". This accounts for the rows that are not finite."
    return Cause(
        kind=hypothesis.kind, evidence=evidence, advice=hypothesis.advice, attended=hypothesis.attended
    )
