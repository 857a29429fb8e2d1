"""An operation done in a narrower format than the side declares: a float (precision) or a grid (quantization)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.allowance import ROUNDINGS, operands
from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample, number
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.distance import norms
from bisect_hooks.core.formats import integer_format, quantization_step, round_to, roundoff, widen
from bisect_hooks.core.names import LINEARS

_FLOATS = ("bfloat16", "float16", "tf32", "float8_e4m3", "float8_e5m2")
_SCREENED = 64  # output channels on which a product is tried, before the whole weight is rounded


def roundings(sample: Sample, subject: str, head_dim: int | None = None) -> Iterator[Hypothesis]:
    """The side's values lie on a coarser grid, each at a point next to the right value."""
    rows = sample.rows
    expected, actual = rows.expected, rows.actual
    for format in _narrower(sample):
        if np.array_equal(round_to(actual[sample.failing], format), actual[sample.failing]):
            near = rows.errors <= ROUNDINGS * roundoff(format) / 2
            values = np.where(near[:, None], round_to(actual, format), expected)
            yield _hypothesis(f"{subject} is rounded to {format}", rows.format, format, values)
    groups = dict.fromkeys(group for group in ("row", head_dim, 32, 64, 128) if group)
    for bits, group in ((bits, group) for bits in (8, 4) for group in groups):
        step = quantization_step(expected, bits, None if group == "row" else int(group))
        format, nearest = f"int{bits}/{group}", np.rint(actual / step) * step
        values = np.where(np.abs(nearest - expected) <= 0.55 * step, nearest, round_to(expected, format))
        yield _hypothesis(f"{subject} is rounded to {format}", rows.format, format, values)


def rounded_products(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    rows, names = sample.rows, operands(sample.rows.tensor, context.tensors)
    weight, bias = context.weights.get(rows.tensor), context.weights.get(f"{rows.tensor}.bias")
    if rows.tensor not in LINEARS or not weight or len(names) != 1:
        return
    x, matrix = sample.take(context.tensors, names[0]), weight.values
    if matrix.shape != (rows.actual.shape[1], x.shape[1]):
        return

    def product(inputs: str, weights: str, some: slice = slice(None)) -> np.ndarray:
        out = round_to(x, inputs) @ round_to(matrix[some], weights).T
        return out + widen(bias.values[some]) if bias else out

    def misfit(values: np.ndarray) -> float:
        return float(norms(values - rows.actual[:, :_SCREENED])[sample.failing].sum())

    for format in (*_narrower(sample), "int8/row", "int8/32"):
        for what, formats in (
            ("the input", (format, "float32")),
            ("the weight", ("float32", format)),
            ("the input and the weight", (format, format)),
        ):
            if 2 * misfit(product(*formats, slice(_SCREENED))) < misfit(rows.expected[:, :_SCREENED]):
                claim = f"{sample.who} rounds {what} of this product to {format}"
                yield _hypothesis(claim, rows.format, format, product(*formats))


def rounded_scores(sample: Sample, attention: Attention) -> Iterator[Hypothesis]:
    scale = np.float32(attention.spec.attn_scale)
    peak = float(np.abs(attention.products * attention.mask[:, None]).max() * scale)
    for format in ("bfloat16", "float16") if 0 < peak < np.inf else ():
        step = 2 * roundoff(format) * 2 ** np.floor(np.log2(peak))
        claim = (
            f"{sample.who} rounds attention scores to {format}: they reach {number(peak)}, "
            f"where its steps are {number(step)} apart"
        )
        products = round_to(attention.products, format)
        for scores in (
            attention.products * scale,
            products * scale,
            products * round_to(np.array([scale]), format),
            attention.multiply(round_to(attention.q * scale, format)),
        ):
            values = attention.output(attention.capped(round_to(scores, format)))
            yield Hypothesis(
                "precision", claim, "Use a kernel that keeps scores in float32.", values, rounds=True
            )


def _narrower(sample: Sample) -> list[str]:
    return [format for format in _FLOATS if roundoff(format) > roundoff(sample.rows.format)]


def _hypothesis(claim: str, declared: str, format: str, values: np.ndarray) -> Hypothesis:
    claim = f"{claim}, though it is declared as {declared}"
    if integer_format(format):
        return Hypothesis("quantization", claim, "Leave this tensor unquantised.", values, 1, rounds=True)
    return Hypothesis(
        "precision", claim, "Look for a cast, an autocast or a fast-math option.", values, rounds=True
    )
