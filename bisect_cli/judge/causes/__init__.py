"""Why a tensor is wrong. A cause is reported only when it reproduces the side's tensor (see `docs/causes.md`)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bisect_cli.judge.causes.activation import activations
from bisect_cli.judge.causes.advice import with_flag
from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.cache import cache_faults, foreign_entry
from bisect_cli.judge.causes.config import loaded_otherwise, routings
from bisect_cli.judge.causes.hypothesis import Fit, Hypothesis, Sample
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
from bisect_cli.judge.causes.weights import weight_cause
from bisect_cli.judge.faults import Fault, FaultContext, WeightContext, with_causes
from bisect_cli.judge.results import Cause, Difference, Finding
from bisect_hooks.core.measured import Reproduction
from bisect_hooks.core.names import STATES

_FROM_THE_MODULE = ("config", "state", "routing", "overflow")


def explain(fault: Fault, differences: Sequence[Difference] = ()) -> Finding:
    """The finding with its causes, or else with the shape of its error. `differences` turn advice into flags."""
    found, context = fault.finding, fault.context
    who, other = {"a": ("A", "B"), "both": ("B", "the referee")}.get(found.side or "b", ("B", "A"))
    with np.errstate(all="ignore"):
        if isinstance(context, WeightContext):
            return with_causes(found, weight_cause(context, found, who))
        if context is None or not context.compared.failing.any():
            return found
        sample = Sample.of(context.compared, _work(context), who, other)
        reproduced = [with_flag(_reproduced(each, who), found, differences) for each in context.reproductions]
        if state := next((each.state for each in context.reproductions), None):
            found = found.model_copy(update={"tensor": state})
        if module := next((each.module for each in context.reproductions), None):
            found = found.model_copy(update={"module": module})
        # What the side's own attributes, its state or its router explain needs no fitting to arrays.
        if found.tensor in STATES or any(cause.kind in _FROM_THE_MODULE for cause in reproduced):
            return _with_causes_or_shape(found, reproduced, context, sample)
        fit, config = (
            sample.best(_hypotheses(context, sample)),
            sample.best(loaded_otherwise(context, sample)),
        )
        if fit and config and fit.hypothesis.kind == "config":
            fit = None
        causes = [with_flag(_cause(f, sample), found, differences) for f in (fit, config) if f]
        if not causes and (foreign := foreign_entry(context, sample)):
            causes = [foreign]
        return _with_causes_or_shape(found, causes or reproduced, context, sample)


def _with_causes_or_shape(
    found: Finding, causes: Sequence[Cause], context: FaultContext, sample: Sample
) -> Finding:
    return (
        with_causes(found, *causes) if causes else found.model_copy(update={"shape": shape(context, sample)})
    )


def _reproduced(reproduction: Reproduction, who: str) -> Cause:
    match = f"to within {reproduction.left:.1g}" if reproduction.left else "exactly"
    proof = (
        "accounts for the rows that are not finite"
        if reproduction.left is None
        else f"reproduces {who}'s tensor {match}"
    )
    evidence = f"{who} {reproduction.claim}. This {proof}."
    return Cause(kind=reproduction.kind, evidence=evidence, advice=reproduction.advice or None)


def kind_of(fault: Fault) -> str | None:
    return next((cause.kind for cause in explain(fault).causes), None)


def _hypotheses(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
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
        yield from kind(context, sample)
    if attention := Attention.of(context, sample):
        for of_attention in (
            score_overflows,
            rounded_scores,
            attention_caps,
            attention_scales,
            head_mappings,
        ):
            yield from of_attention(sample, attention)
        yield from masks(sample, attention, context.prompt_length)
    for kind in (factors, layouts, rounded_products):
        yield from kind(context, sample)
    yield from roundings(
        sample, f"{sample.who}'s {sample.rows.tensor}", context.spec.head_dim if context.spec else None
    )


def _work(context: FaultContext) -> int:
    if context.compared.tensor == "attn" and context.spec and context.keys:
        return context.spec.heads * context.keys.length
    return context.compared.actual.shape[1]


def _cause(fit: Fit, sample: Sample) -> Cause:
    hypothesis = fit.hypothesis
    evidence = hypothesis.claim
    if not fit.everywhere and hypothesis.kind != "cache":
        step, position = sample.rows.steps[sample.first], sample.rows.positions[sample.first]
        evidence += (
            f" (not in every row: first {f'in decode step {step}' if step else f'at position {position:,}'})"
        )
    match = f"to within {fit.left:.1g}" if fit.left else "exactly"
    if np.isfinite(sample.rows.actual[sample.failing]).all():
        evidence += f". This reproduces {sample.who}'s tensor {match}."
    else:
        evidence += ". This accounts for the rows that are not finite."
    return Cause(
        kind=hypothesis.kind, evidence=evidence, advice=hypothesis.advice, attended=hypothesis.attended
    )
