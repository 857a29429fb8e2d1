"""What the logits say: how much the sides differ, why their texts part, and whether the sampler is to blame."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.results import Blame, Cause, Finding, Parting
from bisect_hooks.core.types import Output, Tokens

# Between 4-bit models (at most 0.86) and ruined ones (at least 1.3); `docs/benchmarks.md` has the measurements.
DEFAULT_MAX_KL = 1.1
NEAR_TIE = 6.0  # a margin within this many standard deviations of the logits' difference
WIDEST_TIE = 1.0  # in logits: with more, one token is clearly ahead however noisy B is
LOGPROB_LIMIT = 1.0  # nats, for a trace with nothing else: honest 16-bit and 8-bit runs stay far below
LEAST_LEFT = 1e-4  # a log-probability printed as 0.0000 may leave this much for the other tokens


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl(a: np.ndarray, b: np.ndarray) -> float:
    """KL(A || B) in nats. Infinite when either side has no distribution."""
    first, second = log_softmax(a), log_softmax(b)
    with np.errstate(all="ignore"):
        value = float(np.where(np.exp(first) == 0, 0, np.exp(first) * (first - second)).sum())
    return max(value, 0.0) if np.isfinite(value) else np.inf


def noise(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.std(b - a))


@dataclass(frozen=True)
class Choices:
    """One side on the shared tokens."""

    output: Output
    logits: dict[int, np.ndarray]  # by step
    stop_ids: Tokens | None
    fed: Tokens = ()  # by step: the token whose log-probability `output` has


def parting(a: Choices, b: Choices, steps: int) -> Parting | None:
    step = next((step for step in range(steps) if a.output.tokens[step] != b.output.tokens[step]), None)
    if step is None:
        return None
    highest = max(a.output.tokens[step], b.output.tokens[step])
    if step not in a.logits or step not in b.logits or highest >= len(a.logits[step]):
        return Parting(step=step)
    logits = a.logits[step]
    margin = float(logits[a.output.tokens[step]]) - float(logits[b.output.tokens[step]])
    level = abs(margin) <= min(NEAR_TIE * noise(logits, b.logits[step]), WIDEST_TIE)
    return Parting(step=step, margin=margin, near_tie=level)


def sampling_fault(request: int, prompt_length: int, a: Choices, b: Choices, steps: int) -> Finding | None:
    """The logits agree, yet the token chosen or the stop differs."""

    def found(step: int, side: Blame | None, evidence: str, advice: str) -> Finding:
        cause = Cause(kind="sampling", evidence=evidence, advice=advice)
        return Finding(
            stage="sampling",
            request=request,
            step=step,
            tensor="logits",
            position=prompt_length - 1 + step,
            side=side,
            method="exact",
            causes=[cause],
        )

    sides: dict[Blame, Choices] = {"a": a, "b": b}
    departures = {name: _departures(side, steps) for name, side in sides.items()}
    ended = False
    for step in range(steps):
        token = a.output.tokens[step]
        if token != b.output.tokens[step]:
            # If both pass over their best token somewhere, both have a penalty, and a near-tie may lie behind it.
            if all(departures.values()) or step not in a.logits or step not in b.logits:
                continue
            for name, side in sides.items():
                gap = departures[name].get(step, 0.0)
                if gap > NEAR_TIE * noise(a.logits[step], b.logits[step]):
                    evidence = (
                        f"{name.upper()} chose token {side.output.tokens[step]}, though its own logits put token "
                        f"{int(side.logits[step].argmax())} ahead by {gap:.3g}."
                    )
                    return found(
                        step, name, evidence, "Look for a penalty or a filter in its generation settings."
                    )
        elif a.stop_ids and b.stop_ids and not ended:
            stops = token in a.stop_ids, token in b.stop_ids
            if stops[0] != stops[1]:
                first, second = "AB" if stops[0] else "BA"
                evidence = f"Both chose token {token}. It ends the text for {first}, but {second} goes on."
                return found(step, None, evidence, f"Add {token} to {second}'s stop tokens.")
            ended = stops[0]
    return None


def _departures(side: Choices, steps: int) -> dict[int, float]:
    """By step: how far below its own best logit the side chose."""
    chosen = {step: side.output.tokens[step] for step in side.logits if step < steps}
    gaps = {
        step: float(side.logits[step].max()) - float(side.logits[step][token])
        for step, token in chosen.items()
        if 0 <= token < len(side.logits[step])
    }
    return {step: gap for step, gap in gaps.items() if gap > 0}


def logprob_fault(request: int, prompt_length: int, a: Choices, b: Choices, steps: int) -> Finding | None:
    """For a side with no logits: the first step at which the token that both were fed is not as likely on both."""
    for step in range(steps):
        gaps = []
        first, second = (side.output.logprobs[step : step + 1] or (None,) for side in (a, b))
        if first[0] is not None and second[0] is not None:
            same = a.fed[step : step + 1] == b.fed[step : step + 1]
            gaps.append(abs(first[0] - second[0]) if same else _least_gap(first[0], second[0]))
        for side, other in ((a, b), (b, a)):
            if step in side.logits and 0 <= other.output.tokens[step] < len(side.logits[step]):
                gaps.append(float(side.logits[step].max() - side.logits[step][other.output.tokens[step]]))
        if max(gaps, default=0) > LOGPROB_LIMIT:
            return Finding(
                stage="decode" if step else "prefill",
                request=request,
                step=step,
                tensor="logits",
                position=prompt_length - 1 + step,
                error=max(gaps),
                threshold=LOGPROB_LIMIT,
                method="drift",
            )
    return None


def _least_gap(first: float, second: float) -> float:
    """Each side took its own likeliest token. The other's is no likelier there, and has at most what is left."""

    def most_for_another(own: float) -> float:
        return min(own, float(np.log(max(-np.expm1(min(own, 0.0)), LEAST_LEFT))))

    return max(first - most_for_another(second), second - most_for_another(first))
