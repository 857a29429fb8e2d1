"""A server against itself: the same tokens, computed in two ways, must give the same log-probabilities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from bisect_cli.judge.logprobs import Excess, Limit, distances, shared_steps
from bisect_cli.judge.results import Cause, Finding
from bisect_hooks.core.replies import Reply

Kind = Literal["prefill", "cache", "repeat", "load"]
# A probe must fail this often, and in this share of its tries, before its cause is more than chance.
LEAST_ROUNDS, STEADY_SHARE = 3, 0.75


@dataclass(frozen=True)
class Probe:
    kind: Kind
    request: int
    expected: Reply
    got: Reply
    variant: int = 0  # tells a round's probes of one kind and request apart
    # [row], where the rows are not the first steps: each is then a prefill of its own
    steps: tuple[int, ...] = ()
    retokenized: bool = False  # it went as text, which the server may have cut into other tokens

    @property
    def distances(self) -> list[float | None]:
        rows = len(self.steps) or shared_steps(self.expected.choices, self.got.choices)
        return distances(self.expected.choices[:rows], self.got.choices[:rows])

    @property
    def compared(self) -> bool:
        return any(value is not None for value in self.distances)


Failure = tuple[Probe, Excess]


def failures(probes: Sequence[Probe], limit_of: Callable[[Probe], Limit]) -> list[Failure]:
    return [(probe, excess) for probe in probes if (excess := limit_of(probe).excess(probe.distances))]


def probe_faults(
    noun: str, probes: Sequence[Probe], failed: Sequence[Failure], controls_cache: bool
) -> list[tuple[Finding, Probe]]:
    """Each finding with the probe that shows it. A server that differs at random explains all else."""

    def tries(probe: Probe) -> tuple[int, int]:
        """How often this very probe failed, and how often it was made."""
        key = probe.kind, probe.request, probe.variant
        wrong = sum((other.kind, other.request, other.variant) == key for other, _ in failed)
        return wrong, sum((other.kind, other.request, other.variant) == key for other in probes)

    at_random = controls_cache and any(probe.kind == "repeat" for probe, _ in failed)
    found = []
    explained: set[str] = set()
    for probe, excess in () if at_random else failed:
        wrong, made = tries(probe)
        steady = wrong >= max(LEAST_ROUNDS, STEADY_SHARE * made)
        if probe.kind in ("prefill", "cache") and probe.kind not in explained and steady:
            found.append((_finding(probe, excess, _steady_cause(noun, probe, f"{wrong} of {made}")), probe))
            # Where a request cannot go round the cache, any other may be a hit too.
            explained |= (
                {probe.kind} if controls_cache or probe.kind == "prefill" else {"cache", "repeat", "load"}
            )
    if rest := [failure for failure in failed if failure[0].kind not in explained]:
        probe, excess = min(rest, key=lambda failure: (failure[0].kind != "repeat", failure[0].request))
        found.append((_finding(probe, excess, _flaky(noun, probes, [probe for probe, _ in rest])), probe))
    return found


def _steady_cause(noun: str, probe: Probe, times: str) -> Cause:
    if probe.kind == "prefill":
        return Cause(
            kind="cache",
            evidence=(
                "Decoding, which reads the KV cache, gives other log-probabilities than a prefill of the same "
                f"tokens, in {times} tries."
            ),
            advice=f"Restart {noun} with a wider cache format, another kernel, or no speculative decoding.",
        )
    taken = f", with {probe.got.cached} tokens taken from it," if probe.got.cached else ""
    return Cause(
        kind="cache",
        evidence=(
            f"A request that may use the prefix cache{taken} gives other log-probabilities than the same one "
            f"computed anew, in {times} tries."
        ),
        advice=f"Restart {noun} with its prefix cache, or its reuse of cached chunks, switched off.",
    )


_WAYS: dict[Kind, str] = {
    "repeat": "sent again alone",
    "load": "sent among others",
    "cache": "with the prefix cache",
    "prefill": "as a prefill",
}


def _flaky(noun: str, probes: Sequence[Probe], failed: Sequence[Probe]) -> Cause:
    counts = [
        f"{sum(p.kind == kind for p in failed)} of {total} {way}"
        for kind, way in _WAYS.items()
        if (total := sum(p.kind == kind for p in probes))
    ]
    advice = "Raise --repeat to learn how often."
    if {probe.kind for probe in failed} == {"load"}:
        advice = f"Only requests among others differed: restart {noun} with one slot, or a batch size of 1."
    return Cause(
        kind="flaky", evidence=f"Replies that differ from the usual one: {', '.join(counts)}.", advice=advice
    )


def _finding(probe: Probe, excess: Excess, cause: Cause) -> Finding:
    step, length = probe.steps[excess.row] if probe.steps else excess.row, probe.expected.prompt_length
    return Finding(
        stage="decode" if step else "prefill",
        request=probe.request,
        step=step,
        tensor="logits",
        position=length - 1 + step if length else None,
        side="b",
        error=excess.error,
        threshold=excess.threshold,
        method="drift",
        causes=[cause],
    )
