"""Whether a server's log-probabilities are the model's, up to its weight format, and if not, why."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bisect_cli.case.types import Options
from bisect_cli.explain.imitation import CLOSER_IN_NOISE, Imitation, Tested
from bisect_cli.judge.logprobs import LEAST_NOISE, Excess, Limit, guessed_noise, typical
from bisect_cli.judge.probes import Probe
from bisect_cli.judge.results import Finding
from bisect_cli.judge.served import Followed, logprob_finding, penalty_in_logprobs
from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.names import matches
from bisect_hooks.core.replies import Rounding
from bisect_hooks.engines.server.formats import USUAL

# Times the rounded model's distance, from which a quantised server is tested for mistakes even within its limit.
SUSPICIOUS, SUSPICIOUS_IN_8_BITS = 1.1, 1.5
EXAMINED = 8  # of many requests, the limit is measured on the first and the farthest


@dataclass(frozen=True)
class Measure:
    """How far the server is from the trusted side, beside how far it may be."""

    distance: float | None = None
    limits: dict[int, Limit] = field(default_factory=dict)  # by request
    rounding: Rounding | None = None  # that the limits are from
    measured: bool = False
    finding: Finding | None = None
    tried: tuple[str, ...] = ()  # kinds of mistake, none of which gives the server's log-probabilities
    explained_by: str | None = None  # for a server that does not say: the finest format that would

    @property
    def noise(self) -> float:
        return typical([limit.noise for limit in self.limits.values()])


def examined(followed: Sequence[Followed]) -> list[Followed]:
    compared = [one for one in followed if any(value is not None for value in one.distances)]
    farthest = sorted(compared[1:], key=lambda one: -typical(one.distances))[: EXAMINED - 1]
    return sorted([*compared[:1], *farthest], key=lambda one: one.number)


def measure(
    followed: Sequence[Followed], imitation: Imitation | None, rounding: Rounding | None, options: Options
) -> Measure:
    if not followed:
        return Measure()
    if rounding or options.threshold is not None:
        found = _under(followed, imitation, rounding or USUAL[0], options)
        if found.finding is None and imitation and found.measured and options.threshold is None:
            return _hidden_in_noise(found, followed, imitation)
        return _explained(found, followed, imitation)
    found = _under(followed, imitation, USUAL[0], options)
    if found.finding is None:
        return replace(found, explained_by=USUAL[0].name)
    # A mistake that gives the server's values outweighs a format that only gives as much noise.
    finest, eight_bits = found, _under(followed, imitation, USUAL[1], options)
    caused = _explained(
        replace(eight_bits, finding=eight_bits.finding or finest.finding), followed, imitation
    )
    if caused.finding and caused.finding.causes:
        return caused
    for coarser in USUAL[1:]:
        found = eight_bits if coarser is USUAL[1] else _under(followed, imitation, coarser, options)
        if found.finding is None:
            return replace(found, explained_by=coarser.name, tried=caused.tried)
    return replace(found, tried=caused.tried)


def _hidden_in_noise(found: Measure, followed: Sequence[Followed], imitation: Imitation) -> Measure:
    """Quantisation leaves room for a real fault. It still shows, in that the model with that mistake comes nearer."""
    integer = integer_format(found.rounding.weights) if found.rounding else None
    one = max(
        followed, key=lambda one: typical(one.distances) / max(found.limits[one.number].noise, LEAST_NOISE)
    )
    limit, apart = found.limits[one.number], typical(one.distances)
    if integer is None or apart < (SUSPICIOUS if integer[0] < 8 else SUSPICIOUS_IN_8_BITS) * limit.noise:
        return found
    tested = imitation.test_mistakes(one, limit, None)
    if tested.cause is None:
        return found
    row = next(row for row, value in enumerate(one.distances) if value is not None and value > tested.left)
    finding = logprob_finding(one, Excess(row, apart, CLOSER_IN_NOISE * tested.left), "drift", [tested.cause])
    return replace(found, finding=finding)


def _under(
    followed: Sequence[Followed], imitation: Imitation | None, rounding: Rounding, options: Options
) -> Measure:
    measured = imitation.limits(rounding) if imitation else None
    limits = measured or [
        Limit(min(guessed_noise(side, rounding) for side in (one.listed, one.expected))) for one in followed
    ]
    by_request = {one.number: replace(limit, given=options.threshold) for one, limit in zip(followed, limits)}
    finding = None
    for one in followed:
        if excess := by_request[one.number].excess(one.distances):
            finding = logprob_finding(
                one, excess, "drift" if measured and options.threshold is None else "fixed", ()
            )
            break
    distance = typical([value for one in followed for value in one.distances])
    return Measure(distance, by_request, rounding, bool(measured), finding)


def _explained(found: Measure, followed: Sequence[Followed], imitation: Imitation | None) -> Measure:
    if found.finding is None or imitation is None or found.distance == math.inf:
        return found
    one = next(one for one in followed if one.number == found.finding.request)
    limit, position = replace(found.limits[one.number], given=None), found.finding.position
    if penalty := penalty_in_logprobs(imitation.noun, one, limit):
        tested, stage = Tested(penalty), "sampling"
    else:
        onset = position if position != one.position(0) else None
        tested, stage = imitation.test_mistakes(one, limit, onset), found.finding.stage
    finding = found.finding.model_copy(
        update={"causes": [tested.cause] if tested.cause else [], "stage": stage}
    )
    return replace(found, finding=finding, tried=() if tested.cause else tested.tried)


def probe_limit(probe: Probe, found: Measure, threshold: float | None) -> Limit:
    """Both replies come from the same weights, so a quantised format's measured noise would be far too wide."""
    measured = found.limits.get(probe.request) if found.measured else None
    if measured and found.rounding and integer_format(found.rounding.weights) is None:
        noise = 2 * measured.noise
    else:
        noise = guessed_noise(probe.expected.choices)
    return Limit(noise, jumps=probe.retokenized or bool(measured and measured.jumps), given=threshold)


def earliest(findings: Sequence[Finding | None], ignore: Sequence[str]) -> list[Finding]:
    """The first of each kind, in order. Of two at one step, one that has a cause goes first."""
    kept = [one for one in findings if one and not matches(ignore, None, one.tensor)]
    kept.sort(
        key=lambda one: (
            one.request,
            one.stage != "tokens",
            one.step,
            not one.causes,
            one.stage == "sampling",
        )
    )
    kinds: dict[object, Finding] = {}
    for one in kept:
        kinds.setdefault((one.stage, *(cause.kind for cause in one.causes)), one)
    return list(kinds.values())
