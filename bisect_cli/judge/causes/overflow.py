"""A value, a norm's squares or a score that float16 cannot hold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample, number
from bisect_cli.judge.causes.norm import norm_input
from bisect_cli.judge.causes.spans import unrecorded
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.formats import FLOAT16_MAX, round_to, widen
from bisect_hooks.core.names import NORMS

_LIMIT = "float16's 65,504"
_WIDER = "Use bfloat16 or float32."


def overflows(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    rows = sample.rows
    peak = np.abs(rows.expected[sample.first]).max()
    if peak > FLOAT16_MAX:
        claim = f"The result reaches {number(peak)}, past {_LIMIT}, and {sample.who}"
        yield Hypothesis("overflow", f"{claim}'s is not finite", _WIDER, round_to(rows.expected, "float16"))
        yield Hypothesis(
            "overflow", f"{claim} clips it", _WIDER, rows.expected.clip(-FLOAT16_MAX, FLOAT16_MAX)
        )
    inside = unrecorded(context)
    for name in inside:
        peaks = np.abs(sample.take(context.tensors, name)).max(1)
        if peaks[sample.first] > FLOAT16_MAX:
            claim = f"On the way, {name} reaches {number(peaks[sample.first])}, past {_LIMIT}"
            values = np.where(peaks[:, None] > FLOAT16_MAX, np.nan, rows.expected)
            yield Hypothesis("overflow", f"{claim}, and {sample.who}'s row is not finite", _WIDER, values)
    for name in (rows.tensor, *inside):
        if name in NORMS:
            yield from _in_norm(context, sample, name)


def score_overflows(sample: Sample, attention: Attention) -> Iterator[Hypothesis]:
    for what, factor in (("An attention score", attention.spec.attn_scale), ("A query times a key", 1.0)):
        products = attention.products * factor
        peak = np.abs(products * attention.mask[:, None])[sample.failing].max()
        if peak > FLOAT16_MAX:
            scores = attention.capped(round_to(products, "float16") * (attention.spec.attn_scale / factor))
            lost = ((np.abs(scores) == np.inf) & attention.mask[:, None]).any((1, 2))
            # Scores this large are so coarse that a row which survives says nothing either way.
            survived = np.isfinite(sample.rows.actual).all(1)
            values = np.where(lost[:, None], np.nan, sample.rows.expected)
            values[survived] = sample.rows.actual[survived]
            if not survived.all():
                claim = (
                    f"{what} reaches {number(peak)}, past {_LIMIT}, and {sample.who}'s softmax is not finite"
                )
                yield Hypothesis("overflow", claim, "Compute attention scores in float32.", values)


def _in_norm(context: FaultContext, sample: Sample, name: str) -> Iterator[Hypothesis]:
    """Dividing by an infinite root gives finite zeros, which no check for NaN sees."""
    x = norm_input(context, name)
    if x is None:
        return
    if context.spec and context.spec.norm == "layer":
        x = x - x.mean(-1, keepdims=True)
    squares, own = np.square(x, dtype=np.float64), name == sample.rows.tensor
    peaks, sums = squares.max(-1, keepdims=True), squares.sum(-1, keepdims=True)
    row, subject = sample.index[sample.first], "The input" if own else f"The input of {name}"
    for reach, claim in (
        (peaks, f"{subject} reaches {number(peaks[row].max() ** 0.5)}, and its square exceeds {_LIMIT}"),
        (sums, f"{subject} has squares that sum to {number(sums[row].max())}, past {_LIMIT}"),
    ):
        lost = np.broadcast_to(reach > FLOAT16_MAX, x.shape)
        if lost[row].any() and (values := _without(context, sample, name, lost)) is not None:
            result = "only its bias" if f"{name}.bias" in context.weights else "zeros"
            claim = f"{claim}, so {sample.who}'s norm puts out {result}"
            yield Hypothesis("overflow", claim, "Compute the norms in float32.", values)


def _without(context: FaultContext, sample: Sample, name: str, lost: np.ndarray) -> np.ndarray | None:
    """The culprit, with the norm `name` normalising to zero where `lost` [row, head, channel]."""
    expected, weights = sample.rows.expected, context.weights
    if name == sample.rows.tensor:
        bias = widen(weights[f"{name}.bias"].values) if f"{name}.bias" in weights else np.float32(0)
        lost = lost[sample.index]
        if lost.size != expected.size:
            return None
        return np.where(lost, bias, expected.reshape(lost.shape)).reshape(expected.shape)
    if not context.redo or not context.spec or name not in weights:
        return None
    # A weight for each row does it, since the decoder's norm broadcasts its weight.
    gains = np.where(lost, np.float32(-context.spec.norm_offset), widen(weights[name].values))
    gains = gains if name in ("q_norm", "k_norm") else gains[:, 0]
    return context.redo(context.spec, {**weights, name: replace(weights[name], values=gains)})[sample.index]
