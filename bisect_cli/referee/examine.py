"""Walks the model once, in execution order, with one layer's weights and arrays in memory at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bisect_cli.case.types import Options
from bisect_cli.judge.drift import PlainRule
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.evidence_log import EvidenceLog
from bisect_cli.judge.faults import Fault, WeightContext
from bisect_cli.judge.recorded import Pair, Recorded
from bisect_cli.judge.replayed import Replayed, Replayer, SideWeights
from bisect_cli.judge.results import Blame, Cost, Finding, Letter, Names
from bisect_cli.judge.rows import distance, median, norms, scales
from bisect_cli.judge.sequence import SequenceJudge
from bisect_cli.judge.stray_logit import replayed_strays
from bisect_cli.judge.weights import SAME_SKETCH, Distance, compare_fingerprints
from bisect_cli.progress import Progress
from bisect_cli.record.sources import Source
from bisect_cli.referee.choice import Referee
from bisect_cli.referee.decoder import DecoderReplayer
from bisect_cli.referee.weights import TrueWeights, differing_names, fingerprints_by_layer
from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.names import matches


def plain_rule(options: Options) -> PlainRule | None:
    limits = options.threshold, options.atol, options.rtol
    return None if all(limit is None for limit in limits) else PlainRule(*limits)


def examine(
    a: Source, b: Source, pairs: Sequence[Pair], referee: Referee, options: Options, progress: Progress
) -> Evidence:
    evidence, plain = Evidence(), plain_rule(options)
    logs = [EvidenceLog(evidence, sides.b.line.number, referee.spec, options.ignore) for sides in pairs]
    judges = [
        SequenceJudge(p.a, p.b, {} if plain else _replayers(referee, p), referee.decoder, plain, log)
        for p, log in zip(pairs, logs)
    ]
    traces = pairs[0].a.trace, pairs[0].b.trace
    prints = [fingerprints_by_layer(trace) for trace in traces]
    count = (
        len(referee.spec.layers) if referee.spec else max((*traces[0].layers(), *traces[1].layers(), -1)) + 1
    )
    stages = [
        (None, "embed"),
        *((layer, "out") for layer in range(count)),
        (None, "final_norm"),
        (None, "logits"),
    ]
    for done, (layer, last) in enumerate(stages):
        progress("Judging the layers", done / len(stages))
        own = [
            {n: p for n, p in side.get(layer, {}).items() if _stage_of(layer, n) == last} for side in prints
        ]
        truth = _true_weights(referee, layer, last, own[0], own[1], plain is None)
        offset = referee.spec.norm_offset if referee.spec else 0.0
        weights: dict[Letter, SideWeights] = {
            "a": truth.examine(a, own[0], offset),
            "b": truth.examine(b, own[1], offset),
        }
        evidence.weights += len(weights["b"].distances)
        wrong = _wrong_weights(weights, plain, options.ignore, layer)
        differing = [name for name, side in wrong.items() if side is not None]
        for one in weights.values():  # a weight that both have wrong is theirs to compute with
            one.used |= {
                n: w
                for n, w in one.actual.items()
                if wrong.get(n, "") is None and w.values.shape == one.used[n].values.shape
            }
        replayed = [judge.stage(layer, last, weights, differing) for judge in judges]
        if last == "logits":
            evidence.stray_logits = {log.request: replayed_strays(r) for log, r in zip(logs, replayed)}
        for name, side in wrong.items():
            if not _is_folded(name, [r.get("a" if side == "a" else "b") for r in replayed]):
                _add_weight_fault(evidence, referee, truth, weights, name, side)
        if "b" in replayed[0]:
            evidence.costs += _costs(layer, truth, weights["b"], replayed[0]["b"])
        for mapped in (*traces, referee.checkpoint):
            if mapped is not None:
                mapped.release()
    return evidence


def _replayers(referee: Referee, sides: Pair) -> dict[Letter, Replayer]:
    both: dict[Letter, Recorded] = {"b": sides.b, "a": sides.a}
    return {
        k: DecoderReplayer(side, referee.spec, sides.patched.get(k))
        for k, side in both.items()
        if referee.spec and (referee.decoder or k in sides.patched) and len(side.grid.steps)
    }


def _stage_of(layer: int | None, weight: str) -> str:
    name = weight.split(".")[0]
    return "out" if layer is not None else name if name in ("final_norm", "logits") else "embed"


def _true_weights(
    referee: Referee, layer: int | None, last: str, a: Mapping, b: Mapping, replays: bool
) -> TrueWeights:
    if referee.checkpoint:
        values = {n: w for n, w in referee.weights(layer, []).items() if _stage_of(layer, n) == last}
        return TrueWeights(layer, values, {}, (a, b))
    names = list(a) if referee.decoder and replays else differing_names(a, b)
    return TrueWeights(layer, referee.weights(layer, names), a, (a, b))


def _wrong_weights(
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


def _add_weight_fault(
    evidence: Evidence,
    referee: Referee,
    truth: TrueWeights,
    weights: Mapping[Letter, SideWeights],
    name: str,
    side: Blame | None,
) -> None:
    blamed, layer = weights["a" if side == "a" else "b"], truth.layer
    found, worst = blamed.distances[name], blamed.distances[name].worst
    tensor = name.removesuffix(".bias").removesuffix(".positions")
    finding = Finding(
        stage="weights",
        layer=layer,
        tensor=tensor,
        side=side if referee.checkpoint else None,
        error=float(worst.errors[0]) if worst else found.error,
        threshold=float(worst.allowances[0]) if worst else found.allowance,
        method="exact",
        names=Names(
            **{k: w.fingerprints[name].name or name for k, w in weights.items() if name in w.fingerprints}
        ),
        detail=worst.detail(0, None).model_copy(update={"position": None}) if worst else None,
    )

    def reference_at(other: int | None) -> Mapping:
        return referee.weights(other, [name])

    context = WeightContext(layer, name, referee.spec, truth.values, blamed.actual, reference_at)
    (evidence.shared if side is None else evidence.faults).add(Fault(finding, context))


def _costs(layer: int | None, truth: TrueWeights, weights: SideWeights, replayed: Replayed) -> list[Cost]:
    """What each quantised weight adds to its operation's output, on the side's own inputs."""
    formats = {name: w.format for name, w in weights.used.items() if integer_format(w.format)}
    if not formats or replayed.again is None:
        return []
    exact = replayed.again({name: replace(w, input_format=None) for name, w in truth.values.items()}).own
    costs = []
    for name, format in formats.items():
        if name in replayed.contexts:
            errors = distance(
                exact[name], replayed.contexts[name].compared.expected, scales(norms(exact[name]))
            )
            costs.append(Cost(layer=layer, tensor=name, format=format, error=median(errors)))
    return costs
