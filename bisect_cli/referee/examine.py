"""Walks the model once, in execution order, with one layer's weights and arrays in memory at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bisect_cli.case.types import Options
from bisect_cli.judge.drift import PlainRule
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.evidence_log import EvidenceLog
from bisect_cli.judge.faults import Fault, WeightContext
from bisect_cli.judge.groups import are_few, computes_alike
from bisect_cli.judge.modules import made_by_weights
from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.replayed import Replayed, SideWeights
from bisect_cli.judge.results import Blame, Cause, Finding, Letter, Names
from bisect_cli.judge.rows import Compared
from bisect_cli.judge.sequence import SequenceJudge
from bisect_cli.judge.stray_logit import replayed_strays
from bisect_cli.judge.weights import SAME_SKETCH, Distance, compare_fingerprints, has_same_values, is_shifted
from bisect_cli.progress import Progress
from bisect_cli.recording.sources import Source
from bisect_cli.referee.costs import add_costs, input_of
from bisect_cli.referee.interface import Fingerprints, Referee
from bisect_cli.referee.updates import UpdateReview
from bisect_cli.referee.weights import TrueWeights, stage_of_weight
from bisect_hooks.core.names import matches
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import CALIBRATED, Weight

GROSS_WEIGHT_ERROR = 0.3  # over the whole tensor; two unrelated weights are 1.4 apart


def plain_rule(options: Options) -> PlainRule | None:
    limits = options.threshold, options.atol, options.rtol
    return None if all(limit is None for limit in limits) else PlainRule(*limits)


def layer_count(spec: Spec | None, a: Trace, b: Trace) -> int:
    return len(spec.layers) if spec else max((*a.layers(), *b.layers(), -1)) + 1


def examine(
    a: Source, b: Source, pairs: Sequence[Pair], referee: Referee, options: Options, progress: Progress
) -> Evidence:
    evidence, plain = Evidence(), plain_rule(options)
    logs = [
        EvidenceLog(evidence, sides.b.line.number, referee.spec_with_heads, options.ignore) for sides in pairs
    ]
    judges = [
        SequenceJudge(p.a, p.b, {} if plain else referee.replayers(p), plain, log)
        for p, log in zip(pairs, logs)
    ]
    traces = pairs[0].a.trace, pairs[0].b.trace
    prints: dict[Letter, Any] = {
        "a": traces[0].manifest.weights_by_layer(),
        "b": traces[1].manifest.weights_by_layer(),
    }
    aliases = {k: trace.manifest.description.aliases for k, trace in zip("ab", traces)}
    count = layer_count(referee.spec, *traces)
    stages = [
        (None, "embed"),
        *((layer, "out") for layer in range(count)),
        (None, "final_norm"),
        (None, "logits"),
    ]
    for done, (layer, last) in enumerate(stages):
        progress("Judging the layers", done / len(stages))
        own: Fingerprints = {
            k: {n: p for n, p in side.get(layer, {}).items() if stage_of_weight(layer, n) == last}
            for k, side in prints.items()
        }
        truth = referee.true_weights(layer, last, own, plain is None)
        weights: dict[Letter, SideWeights] = {
            "a": truth.examine("a", a, own["a"], referee.spec),
            "b": truth.examine("b", b, own["b"], referee.spec),
        }
        of_updates = UpdateReview(a, b, referee, truth, weights).causes(evidence)
        evidence.weights += len(weights["b"].distances)
        wrong = wrong_weights(weights, plain, options.ignore, layer)
        # A weight that is merely stored in another way is no fault, and excuses none.
        for name, side in list(wrong.items()):
            if _is_stored_otherwise(name, truth.values.get(name), weights["a" if side == "a" else "b"], ()):
                evidence.conventions.add(name)
                del wrong[name]
        wrong_on_both_sides = {name for name, side in wrong.items() if side is None}
        # Where the referee computes with a side's own weight, a wrong one accounts for no wrong tensor.
        differing = [
            name
            for name, side in wrong.items()
            if side is not None
            and not _is_replayed_as_held(name, weights["a" if side == "a" else "b"], plain)
        ]
        for one in weights.values():  # such a weight is theirs to compute with
            one.used |= {
                n: w
                for n, w in one.actual.items()
                if n in wrong_on_both_sides and w.values.shape == one.used[n].values.shape
            }
        replayed = [judge.stage(layer, last, weights, differing) for judge in judges]
        if last == "logits":
            evidence.stray_logits = {log.request: replayed_strays(r) for log, r in zip(logs, replayed)}
        for name, side in wrong.items():
            blamed: Letter = "a" if side == "a" else "b"
            replays = [each.get(blamed) for each in replayed]
            if name in of_updates and side == "b":
                add_weight_fault(evidence, referee, truth, weights, name, side, of_updates[name])
            elif _is_calibrated(layer, name, weights[blamed], replays, aliases[blamed]):
                evidence.calibrated += 1
            elif weights[blamed].fingerprints[name].quantizer:
                add_weight_fault(evidence, referee, truth, weights, name, side)
            elif _is_stored_otherwise(name, truth.values.get(name), weights[blamed], replays) or (
                referee.is_foreign(blamed) and _is_laid_out_otherwise(name, weights[blamed], replays)
            ):
                evidence.conventions.add(name)
            elif not _is_folded(name, replays):
                add_weight_fault(evidence, referee, truth, weights, name, side)
        if "b" in replayed[0]:
            add_costs(evidence, layer, weights["b"], replayed[0]["b"], aliases["b"])
        evidence.refolded |= {name for one in weights.values() for name in one.refolded}
        for mapped in (*traces, referee):
            mapped.release()
    return evidence


def wrong_weights(
    weights: Mapping[Letter, SideWeights], plain: PlainRule | None, ignore: Sequence[str], layer: int | None
) -> dict[str, Blame | None]:
    """None: both sides have the same wrong weight, which is no difference between them."""

    def fails(found: Distance | None) -> bool:
        if found is None or not found.failing:
            return False
        return plain is None or found.worst is None or bool(plain.apply(found.worst).failing.any())

    a, b = weights["a"], weights["b"]
    wrong: dict[str, Blame | None] = {}
    for name in {**a.distances, **b.distances}:
        in_a, in_b = fails(a.distances.get(name)), fails(b.distances.get(name))
        if matches(ignore, layer, name.split(".")[0]) or matches(ignore, layer, name) or not (in_a or in_b):
            continue
        wrong[name] = "both" if in_a and in_b else "a" if in_a else "b"
        if in_a and in_b:
            between = compare_fingerprints(a.fingerprints[name], b.fingerprints[name])
            if between.error <= SAME_SKETCH or (
                not between.failing and between.error < a.distances[name].error / 4
            ):
                wrong[name] = None
    return wrong


def _is_replayed_as_held(name: str, weights: SideWeights, plain: PlainRule | None) -> bool:
    used = weights.used.get(name)
    return plain is None and used is not None and bool(used.quantizer) and used is weights.actual.get(name)


def _is_calibrated(
    layer: int | None,
    name: str,
    weights: SideWeights,
    replays: Sequence[Replayed | None],
    aliases: Mapping[str, str],
) -> bool:
    """The weight is further off than rounding takes it, in directions that its inputs hardly have."""
    found = weights.distances[name]
    if weights.fingerprints[name].quantizer != CALIBRATED or found.scattered is None:
        return False
    if not found.is_past_calibration:
        return True
    due, own = weights.due[name], weights.actual[name]
    inputs = [rows.actual for each in filter(None, replays) if (rows := input_of(layer, name, each, aliases))]
    if not inputs or due.values.ndim > 2:  # an expert gets tokens of its own, which no trace has
        return are_few(found.scattered, due.values.shape)
    return computes_alike(due, own, found.scattered, np.concatenate(inputs))


def _is_folded(name: str, replays: Sequence[Replayed | None]) -> bool:
    """The weight is off, but its tensor is inside a span that is judged whole, or the end of one that passes."""
    tensor = name.split(".")[0]
    return all(
        r is not None
        and (
            tensor in r.folded
            or (r.folded and tensor in r.contexts and not r.contexts[tensor].compared.failing.any())
        )
        for r in replays
    )


def _is_stored_otherwise(
    name: str, truth: Weight | None, weights: SideWeights, replays: Sequence[Replayed | None]
) -> bool:
    """A matched side has the true values in another shape, or plus a constant, or in an order that works."""
    own = weights.actual.get(name)
    if not weights.fingerprints[name].extremes or truth is None or own is None:
        return False
    if not has_same_values(truth, own):
        return False
    if own.values.shape != truth.values.shape or is_shifted(truth, own):
        return True
    return _all_pass(_made_by(name, truth, replays))


def _made_by(name: str, truth: Weight, replays: Sequence[Replayed | None]) -> list[Compared]:
    return [
        replay.contexts[tensor].compared
        for replay in filter(None, replays)
        for tensor in made_by_weights([truth.name], replay.modules) or {name.removesuffix(".bias")}
        if tensor in replay.contexts
    ]


def _all_pass(tensors: Sequence[Compared]) -> bool:
    return bool(tensors) and not any(rows.failing.any() for rows in tensors)


def _is_laid_out_otherwise(name: str, weights: SideWeights, replays: Sequence[Replayed | None]) -> bool:
    """The weight is nothing like the reference's, yet its own tensor, or its whole layer, is as it should be."""
    tensors = [context.compared for replay in replays if replay for context in replay.contexts.values()]
    passes = _all_pass(tensors) or (
        name in weights.due and _all_pass(_made_by(name, weights.due[name], replays))
    )
    # A run uses only some experts and some embeddings, so it cannot vouch for the others.
    partly_used = len(weights.fingerprints[name].shape) > 2 or name.startswith("embed")
    return (
        passes
        and (not partly_used or weights.distances[name].error == float("inf"))
        and weights.distances[name].error > GROSS_WEIGHT_ERROR
        and weights.fingerprints[name].name not in weights.unloaded
    )


def add_weight_fault(
    evidence: Evidence,
    referee: Referee,
    truth: TrueWeights,
    weights: Mapping[Letter, SideWeights],
    name: str,
    side: Blame | None,
    cause: Cause | None = None,
) -> None:
    blamed, layer = weights["a" if side == "a" else "b"], truth.layer
    if blamed.fingerprints[name].name in blamed.unloaded:
        cause = _unloaded(side)
    found, worst = blamed.distances[name], blamed.distances[name].worst
    tensor = name.removesuffix(".bias").removesuffix(".positions")
    finding = Finding(
        stage="weights",
        layer=layer,
        tensor=tensor,
        side=side if referee.own_weights else None,
        error=float(worst.errors[0]) if worst else found.error,
        threshold=float(worst.allowances[0]) if worst else found.allowance,
        method="exact",
        module=referee.owner_of(layer, name, truth.values[name].name if name in truth.values else ""),
        causes=[cause] if cause else [],
        names=Names(
            **{k: w.fingerprints[name].name or name for k, w in weights.items() if name in w.fingerprints}
        ),
        detail=worst.detail(0, None).model_copy(update={"position": None}) if worst else None,
    )

    def reference_at(other: int | None) -> Mapping:
        return referee.weights(other, [name])

    context = WeightContext(layer, name, referee.spec_with_heads, blamed.due, blamed.actual, reference_at)
    (evidence.shared if side is None else evidence.faults).add(
        Fault(finding, None if finding.causes else context)
    )


def _unloaded(side: Blame | None) -> Cause:
    return Cause(
        kind="weights",
        evidence=f"{str(side).upper()} did not find this weight in its checkpoint, and filled it by itself.",
        advice="Compare the names in the checkpoint with those that this release expects.",
    )
