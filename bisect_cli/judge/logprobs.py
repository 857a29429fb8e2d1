"""How far two lists of likely tokens are apart, and how far rounding may take them.

The distance of a step is the standard deviation, over the listed tokens, of the difference in log-probability.
Unlike the KL it does not vanish where the model is sure of itself, so every step is as good a witness as any other.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.outputs import kl, log_softmax
from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.replies import Choice, Rounding, Token

# Times the distance of the rounded model. In the benchmark, healthy servers lie at about that distance itself.
TYPICAL_FACTOR = 2.0  # for a request's steps together; raised for few steps, whose mean is less sure
STEP_FACTOR = 6.0  # for one step
LEAST_NOISE = 2e-3  # nats: some servers print few digits
# Where it cannot be measured, the noise is this share of the spread of the listed log-probabilities, by weights' bits.
_SHARES = {8: 0.1, 6: 0.2, 5: 0.3, 4: 0.6, 3: 1.2, 2: 2.4}


def listing(logits: np.ndarray, listed: Choice, token: Token | None = None) -> Choice:
    """A model's own log-probabilities of the listed tokens, and of as many that it finds likeliest itself."""
    logprobs, count = log_softmax(logits), min(max(len(listed.top), 1), len(logits))
    ids = {*np.argpartition(-logprobs, count - 1)[:count].tolist(), *listed.top, listed.token}
    top: dict[Token, float] = {
        id: float(logprobs[id]) for id in ids if isinstance(id, int) and 0 <= id < len(logits)
    }
    return Choice(token, top)


def _paired(first: Choice, second: Choice, without: Collection[Token] = ()) -> np.ndarray:
    """[side, token]. A token that one list lacks gets the most that it can have there, if that is a difference."""
    pairs = []
    for token in {**first.top, **second.top}:
        one, other = first.top.get(token), second.top.get(token)
        if one is None and other is not None and first.rest is not None and other > first.rest:
            one = first.rest
        if other is None and one is not None and second.rest is not None and one > second.rest:
            other = second.rest
        if one is not None and other is not None and token not in without:
            pairs.append((one, other))
    return np.array(pairs, np.float64).reshape(-1, 2).T


def distance(first: Choice, second: Choice, without: Collection[Token] = ()) -> float | None:
    """None if the lists have nothing to compare. Infinite if either has a value that is not a number."""
    broken = [any(math.isnan(value) for value in side.top.values()) for side in (first, second)]
    if any(broken):
        return math.inf
    one, other = _paired(first, second, without)
    if not len(one):
        return None
    with np.errstate(all="ignore"):
        value = float(np.std(one - other) if len(one) > 2 else np.abs(one - other).max())
    return value if math.isfinite(value) else math.inf


def distances(first: Sequence[Choice], second: Sequence[Choice]) -> list[float | None]:
    return [distance(one, other) for one, other in zip(first, second)]


def listed_kl(first: Choice, second: Choice) -> float | None:
    """KL(first || second) among the listed tokens. Their sum is not trusted: some servers round it badly."""
    one, other = _paired(first, second)
    return kl(one, other) if len(one) > 1 else None


def typical(values: Sequence[float | None]) -> float:
    """The root mean square."""
    known = [value for value in values if value is not None]
    return math.sqrt(sum(value * value for value in known) / len(known)) if known else 0.0


def shared_steps(first: Sequence[Choice], second: Sequence[Choice]) -> int:
    """The steps that had the same tokens before them."""
    for step, (one, other) in enumerate(zip(first, second)):
        if one.token is None or one.token != other.token:
            return step + 1
    return min(len(first), len(second))


def guessed_noise(choices: Sequence[Choice], rounding: Rounding | None = None) -> float:
    """Without `rounding`, the noise between two runs on the same weights."""
    integer = integer_format(rounding.weights) if rounding else None
    bits = integer[0] if integer else 5 if rounding and rounding.weights.startswith("float8") else 8
    spreads = [float(np.std(list(one.top.values()))) if len(one.top) > 2 else 1.0 for one in choices]
    return _SHARES[max(known for known in _SHARES if known <= bits)] * typical(spreads)


@dataclass(frozen=True)
class Excess:
    row: int  # the first that is clearly too far
    error: float
    threshold: float


@dataclass(frozen=True)
class Limit:
    noise: float  # the typical distance that honest rounding gives
    rows: Sequence[float | None] = ()  # the same for each row, where it was measured
    jumps: bool = False  # single rows may be far off and healthy, as where a router's choice tips
    given: float | None = None  # the user's own limit for every row, in place of all that

    def typical(self, count: int) -> float:
        if self.given is not None:
            return self.given
        return TYPICAL_FACTOR * (1 + max(count, 1) ** -0.5) * max(self.noise, LEAST_NOISE)

    def excess(self, found: Sequence[float | None]) -> Excess | None:
        known = {row: value for row, value in enumerate(found) if value is not None}
        if not known:
            return None
        if self.given is not None:
            return next(
                (Excess(row, value, self.given) for row, value in known.items() if value > self.given), None
            )
        values, allowed = list(known.values()), self.typical(len(known))
        usual = float(np.median(values)) if self.jumps and math.inf not in values else typical(values)
        over = [row for row in known if not self.jumps and known[row] > STEP_FACTOR * self._noise_at(row)]
        if usual > allowed:
            factor = allowed / max(self.noise, LEAST_NOISE)
            clear = (row for row in known if known[row] > factor * self._noise_at(row))
            row = next(clear, max(known, key=known.__getitem__))
            return Excess(row, usual, allowed)
        return Excess(over[0], known[over[0]], STEP_FACTOR * self._noise_at(over[0])) if over else None

    def _noise_at(self, row: int) -> float:
        return max(self.noise, LEAST_NOISE, (self.rows[row] or 0.0) if row < len(self.rows) else 0.0)
