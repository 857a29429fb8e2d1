"""Agree, diverge, or no verdict. The report only puts this decision into words."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bisect_cli.judge.answers import Answer
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.results import Letter, Verdict
from bisect_cli.judge.towers import is_named
from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.names import matches


@dataclass(frozen=True)
class Demands:
    """What must have been compared, and how near the outputs must be, for the sides to agree."""

    requests: int
    layers: int
    max_kl: float
    ignore: Sequence[str] = ()
    require: Sequence[str] = ()
    rows: Collection[int] = ()  # positions at which the sketches part
    cache_free: bool = False  # A is B's own cache-free pass, which runs only some steps of a long prompt
    failed: Collection[int] = ()  # requests that failed when they were first examined


@dataclass(frozen=True)
class Gap:
    """Something that "agree" needs, and that was not compared."""

    kind: Literal[
        "prompts",
        "rows",
        "absent",
        "incomparable",
        "all ignored",
        "unknown pattern",
        "required",
        "encoder",
        "inputs",
        "towers",
        "tiles",
        "unsteady",
    ]
    layer: int | None = None
    tensor: str = ""  # or the pattern of --require, or the name of an encoder
    side: Letter | None = None  # that lacks the tensor
    rows: Collection[int] = ()
    request: int = 0


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    kl: float | None  # the mean over all requests and steps
    max_kl: float
    gap: Gap | None = None
    ignored: bool = False  # --ignore matched a tensor that was compared
    # Of a divergence with no fault. None where a fault may lie in what was ignored or never compared.
    rounding: Literal["precision", "quantization"] | None = None


def decide(
    faults: Sequence[Fault],
    evidence: Evidence,
    pairs: Sequence[Pair],
    answers: Collection[Answer],
    demands: Demands,
) -> Decision:
    """`pairs` are the requests whose layers were examined, and `answers` all whose logits were."""
    divergences = [value for answer in answers for value in answer.kl.values()]
    mean_kl = float(np.mean(divergences)) if divergences else None
    if faults:
        return Decision("diverge", mean_kl, demands.max_kl)
    gap = next(_gaps(evidence, pairs, demands), None)
    ignored = any(matches(demands.ignore, *site) for sites in evidence.compared.values() for site in sites)
    ignored = ignored or bool(evidence.towers.ignored)
    if mean_kl is not None and mean_kl > demands.max_kl:
        rounding = None if gap or ignored else _kind_of_rounding(evidence, pairs)
        return Decision("diverge", mean_kl, demands.max_kl, gap, ignored, rounding)
    return Decision("inconclusive" if gap else "agree", mean_kl, demands.max_kl, gap, ignored)


def _kind_of_rounding(evidence: Evidence, pairs: Sequence[Pair]) -> Literal["precision", "quantization"]:
    sides = pairs[0].a, pairs[0].b
    formats = {weight.format for side in sides for weight in side.trace.manifest.weights.values()}
    return "quantization" if any(map(integer_format, formats | evidence.cache_formats)) else "precision"


def _gaps(evidence: Evidence, pairs: Sequence[Pair], demands: Demands) -> Iterator[Gap]:
    """To agree needs the logits and every layer's output, from both sides."""
    if len(pairs) < demands.requests:
        yield Gap("prompts")
        return
    if demands.failed:
        yield Gap("unsteady", request=min(demands.failed))
    for files in (pairs[0].a.description.files, pairs[0].b.description.files):
        if files and files.encoder and files.unrun:
            yield Gap("encoder", tensor=files.unrun[0].name)
    if evidence.towers.unjudged:
        yield Gap("towers")
    if evidence.towers.suspect_tiles:
        yield Gap("tiles", rows=evidence.towers.suspect_tiles)
    if unjudged := set(demands.rows) - set(pairs[0].b.trace.manifest.watch.positions or ()):
        yield Gap("rows", rows=unjudged)
    for sides in pairs:
        request, ran = sides.b.line.number, set(sides.a.choices.logits)
        compared = evidence.compared[request]
        steps = ran if demands.cache_free and len(ran) > 1 else set(range(sides.b.steps))
        for layer, tensor in [*((layer, "out") for layer in range(demands.layers)), (None, "logits")]:
            if (request, layer) not in evidence.drift or not steps <= compared.get((layer, tensor), set()):
                yield _missing(sides, layer, tensor)
        judged = {site for site in compared if not matches(demands.ignore, *site)}
        if not judged:
            yield Gap("all ignored")
        known = compared.keys() | evidence.unpaired["a"] | evidence.unpaired["b"]
        for pattern in demands.require:
            wanted = {site for site in known if matches([pattern], *site)}
            in_towers = [point for point in evidence.towers.compared.values() if is_named([pattern], point)]
            if not wanted and not in_towers:
                yield Gap("unknown pattern", tensor=pattern)
            elif not wanted <= judged or any(is_named(demands.ignore, point) for point in in_towers):
                yield Gap("required", tensor=pattern)


def _missing(sides: Pair, layer: int | None, tensor: str) -> Gap:
    if tensor not in sides.b.tensors(layer):
        return Gap("absent", layer, tensor, "b")
    if tensor not in sides.a.tensors(layer):
        return Gap("absent", layer, tensor, "a")
    return Gap("incomparable", layer, tensor)
