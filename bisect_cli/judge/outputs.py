"""What the logits say: how much the sides differ, and why their texts part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.results import Finding, Parting
from bisect_hooks.core.types import Output, Tokens

# Between 4-bit models (at most 0.86) and ruined ones (at least 1.3); `docs/benchmarks.md` has the measurements.
DEFAULT_MAX_KL = 1.1
NEAR_TIE = 6.0  # a margin within this many standard deviations of the logits' difference
WIDEST_TIE = 1.0  # in logits: with more, one token is clearly ahead however noisy B is
LOGPROB_LIMIT = 1.0  # nats, for a trace with nothing else: honest 16-bit and 8-bit runs stay far below
LEAST_LEFT = 1e-4  # a log-probability printed as 0.0000 may leave this much for the other tokens


def kl_limit(asked: float | None) -> float:
    """`asked` is the user's --max-kl."""
    return DEFAULT_MAX_KL if asked is None else asked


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
    logits: Mapping[int, np.ndarray]  # by step
    stop_ids: Tokens | None
    fed: Tokens = ()  # by step: the token whose log-probability `output` has
    format: str = "float32"  # of the logits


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
