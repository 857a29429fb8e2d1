"""A norm with another epsilon, another weight, or another idea of the mean."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.allowance import operands
from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample, number
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import NORMS

EPSILON = "Compare the norm's epsilon with the model's config."
OFFSET = "Check whether this model's norms multiply by weight or by 1 + weight, and where the 1 is added."
_KIND = "Check which kind of norm this model uses, and over which channels."
_ROWS_FOR_A_WEIGHT = 4  # a gain for each channel fits any single row


def norm_input(context: FaultContext, name: str) -> np.ndarray | None:
    """[row, head, channel], for all rows. A norm over the whole row has one head."""
    inputs = [context.tensors[operand] for operand in operands(name, context.tensors)]
    if not inputs or len({x.shape for x in inputs}) > 1:
        return None
    x = np.sum(inputs, axis=0)
    width = context.weights[name].values.size if name in context.weights else x.shape[1]
    return None if x.shape[1] % width else x.reshape(len(x), -1, width)


def norm_faults(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    name, spec, who, shape = sample.rows.tensor, context.spec, sample.who, sample.rows.actual.shape
    if (
        name not in NORMS
        or not spec
        or name not in context.weights
        or (whole := norm_input(context, name)) is None
    ):
        return
    raw = whole[sample.index].astype(np.float64)
    weight = widen(context.weights[name].values).ravel() + spec.norm_offset
    bias = widen(context.weights[f"{name}.bias"].values) if f"{name}.bias" in context.weights else 0.0
    centred = raw - raw.mean(-1, keepdims=True)
    x, other = (centred, raw) if spec.norm == "layer" else (raw, centred)

    def unit(x: np.ndarray, eps: float = spec.norm_eps, axes: tuple[int, ...] = (2,)) -> np.ndarray:
        return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + eps)

    def norm(normalised: np.ndarray, weight: np.ndarray | float = weight) -> np.ndarray:
        return (normalised * weight + bias).reshape(len(raw), -1).astype(np.float32)

    if raw.size != np.prod(shape) or not sample.is_referee(norm(unit(x))):
        return
    for change in (1, -1):
        claim = f"{who} {offset_words(spec.norm_offset, change)}"
        yield Hypothesis("norm", claim, OFFSET, norm(unit(x), weight + change))
    yield Hypothesis("norm", f"{who} does not apply the norm's weight", OFFSET, norm(unit(x), 1.0))
    verb = (
        "does not subtract the mean, as LayerNorm must"
        if spec.norm == "layer"
        else "subtracts the mean, as RMSNorm must not"
    )
    yield Hypothesis("norm", f"{who} {verb}", _KIND, norm(unit(other)))
    yield Hypothesis("norm", f"{who} normalises all heads together", _KIND, norm(unit(x, axes=(1, 2))))
    squares = np.square(x).mean(-1, keepdims=True)
    claim = f"{who} adds epsilon after the square root, not under it"
    yield Hypothesis("norm", claim, EPSILON, norm(x / (np.sqrt(squares) + spec.norm_eps)))

    failing = sample.failing
    made, plain = (sample.rows.actual.reshape(x.shape) - bias)[failing], (x * weight)[failing]
    divisors = np.square((plain * plain).sum(-1) / (plain * made).sum(-1))  # mean square + the side's epsilon
    eps = max(float(((divisors - squares[failing, :, 0]) / divisors**2).sum() / (divisors**-2).sum()), 0.0)
    claim = f"{who}'s norm has an epsilon of {eps:.2g}, not {spec.norm_eps:.2g}"
    yield Hypothesis("norm", claim, EPSILON, norm(unit(x, eps)), 1)

    offset = sample.factor(unit(x).reshape(shape), sample.rows.expected)
    claim = f"{who} adds {number(offset)} to the norm's weight"
    yield Hypothesis("norm", claim, OFFSET, norm(unit(x), weight + offset), 1)
    if len(np.unique(raw[failing, :, 0])) >= _ROWS_FOR_A_WEIGHT:
        units = unit(x)[failing]
        used = np.nan_to_num((units * made).sum((0, 1)) / np.square(units).sum((0, 1)))
        channel = int(np.argmax(np.abs(used - weight)))
        claim = (
            f"{who}'s norm applies another weight than it loaded: channel {channel} is multiplied by "
            f"{number(used[channel])}, not {number(weight[channel])}"
        )
        changes = np.abs(used - weight)
        if np.median(changes) > 0.1 * changes.mean():  # a fault in a few channels could be any kernel's
            yield Hypothesis("norm", claim, "Check which weight reaches this norm.", norm(unit(x), used), 4)


def offset_words(due: float, change: int) -> str:
    if change > 0:
        return "adds 1 to the norm's weight" + (" twice" if due else ", which this model does not")
    return "does not add 1 to the norm's weight" if due else "takes 1 off the norm's weight"
