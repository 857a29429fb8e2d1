"""One wrong logit among fifty thousand hardly moves the row's norm, and can still end a text or keep it going.

Honest error is spread over the vocabulary. So a logit is a fault when it is off by far more than nearly all others.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.replayed import Replayed
from bisect_cli.judge.results import Blame, Cause, Detail, Finding, Letter, Method, Value
from bisect_cli.judge.rows import Compared
from bisect_hooks.core.formats import roundoff

FEW = 8  # so many may be wrong together; the next largest error is the measure of the honest ones
STANDS_OUT = 5.0  # times that error
ROUNDINGS = 4  # in u, of the logit itself: the largest logits are rounded most
LEAST_SHIFT = 0.1  # changes a token's probability by a tenth


@dataclass(frozen=True)
class Stray:
    step: int
    position: int
    token: int
    expected: float
    actual: float
    allowed: float
    others: float  # the largest error of all but a few logits


def first_stray(rows: Compared, format: str) -> Stray | None:
    """Of rows of logits, made in `format`."""
    if rows.actual.shape[1] < 8 * FEW:
        return None
    for row in np.flatnonzero(np.isfinite(rows.errors)):
        expected, actual = rows.expected[row], rows.actual[row]
        with np.errstate(all="ignore"):
            gaps = _unexplained(expected, actual)
            if not gaps.max() > LEAST_SHIFT:
                continue
            others = float(np.partition(gaps, -FEW - 1)[-FEW - 1])
            allowed = STANDS_OUT * others + ROUNDINGS * roundoff(format) * np.abs(expected) + LEAST_SHIFT
            token = int(np.argmax(gaps / allowed))
        if gaps[token] > allowed[token]:
            values = float(expected[token]), float(actual[token]), float(allowed[token]), others
            return Stray(int(rows.steps[row]), int(rows.positions[row]), token, *values)
    return None


def _unexplained(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """[token]: the error that is left after a shift and a factor common to the row, which drift brings."""
    centred, error = expected - expected.mean(), actual - expected
    slope = (centred * error).sum() / max((centred * centred).sum(), 1e-30)
    return np.abs(error - error.mean() - slope * centred)


def replayed_strays(replayed: Mapping[Letter, Replayed]) -> dict[Letter, Stray | None]:
    """For each side whose logits a referee recomputed."""
    rows = {k: own.contexts["logits"].compared for k, own in replayed.items() if "logits" in own.contexts}
    return {side: first_stray(own, own.format) for side, own in rows.items()}


def stray_fault(
    sides: Pair, between: Stray | None, replayed: Mapping[Letter, Stray | None]
) -> Finding | None:
    """`between` is B's against A's, which counts where a referee did not see both."""
    a, b = replayed.get("a"), replayed.get("b")
    if a and b and (a.step, a.token) == (b.step, b.token):
        same = abs((a.actual - a.expected) - (b.actual - b.expected)) <= max(a.allowed, b.allowed)
        return None if same else stray_finding(sides, b, "both", "replay")
    if b and not (a and a.step < b.step):
        return stray_finding(sides, b, "b", "replay")
    if a:
        return stray_finding(sides, a, "a", "replay")
    return stray_finding(sides, between, None, "drift") if between and len(replayed) < 2 else None


def stray_finding(sides: Pair, stray: Stray, side: Blame | None, method: Method) -> Finding:
    stops = {*(sides.a.description.stop_ids or ()), *(sides.b.description.stop_ids or ())}
    token = f"token {stray.token}" + (", which ends the text," if stray.token in stops else "")
    standard = "it should be" if method == "replay" else "A has"
    cause = Cause(
        kind="logit",
        evidence=(
            f"{'A' if side == 'a' else 'B'}'s logit of {token} is {stray.actual:.3g}, and {standard} "
            f"{stray.expected:.3g}. Nearly all others are right to within {stray.others:.1g}."
        ),
        advice="Look for a bias or a mask on this token, in the output head or just after it.",
    )
    value = Value(channel=stray.token, expected=stray.expected, actual=stray.actual)
    return Finding(
        stage="decode" if stray.step else "prefill",
        request=sides.b.line.number,
        step=stray.step,
        tensor="logits",
        position=stray.position,
        side=side,
        error=abs(stray.actual - stray.expected),
        threshold=stray.allowed,
        method=method,
        causes=[cause],
        detail=Detail(position=stray.position, values=[value]),
    )
