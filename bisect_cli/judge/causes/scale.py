"""A constant factor: on a tensor, on the attention scores, or on the embedding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.hypothesis import LEFT_OVER, Hypothesis, Sample, number, times
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.names import CACHES


def factors(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    rows, spec, who = sample.rows, context.spec, sample.who
    if rows.tensor == "embed" and spec and context.redo:
        rest = context.redo(replace(spec, embed_scale=0.0), context.weights)[sample.index]
        factor = sample.factor(rows.expected - rest, rest)
        claim = (
            f"{who} scales the embedding by {times(factor * spec.embed_scale)}, not {times(spec.embed_scale)}"
        )
        advice = "Check the embedding scale, and the format in which it is kept."
        if rows.actual[sample.first].any():
            yield Hypothesis("scale", claim, advice, factor * (rows.expected - rest) + rest, 1)
    factor = sample.factor(rows.expected)
    values = factor * rows.expected
    # Beside the expected rows, any small rows are near a small multiple of them.
    if not np.linalg.norm((values - rows.actual)[sample.failing]) < LEFT_OVER * np.linalg.norm(
        values[sample.failing]
    ):
        return
    if rows.tensor in CACHES:
        # A cache is held to its exact values, but the product was rounded to its format once more.
        limit = np.minimum(2 * roundoff(rows.format), LEFT_OVER * rows.errors)
        rounded = sample.gaps(values) <= limit
        values = np.where(rounded[:, None], rows.actual, values)
        claim = f"{who}'s cache holds {times(factor)} times what was written"
        yield Hypothesis(
            "cache", claim, "Check the scales with which the cache is stored and read.", values, 1
        )
    else:
        routed = rows.tensor == "mlp_out" and "router" in context.tensors
        advice = (
            "Check the factor on the routed experts."
            if routed
            else "Look for a factor that is missing, or applied twice."
        )
        yield Hypothesis(
            "scale", f"{who}'s {rows.tensor} is {times(factor)} times what it should be", advice, values, 1
        )


def attention_scales(sample: Sample, attention: Attention) -> Iterator[Hypothesis]:
    def output(scale: float) -> np.ndarray:
        return attention.output(attention.capped(attention.products * scale))

    due = attention.spec.attn_scale
    scale = sample.tune(output, due / 256, due * 256)
    claim = f"{sample.who}'s attention scale is {number(scale)}, {times(scale / due)} times the right {number(due)}"
    advice = (
        "Check the attention scale: it is not always one over the root of the head size, and is applied once."
    )
    yield Hypothesis("scale", claim, advice, output(scale), 1)
