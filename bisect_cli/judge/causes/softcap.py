"""A soft cap on attention scores or logits that is left out, added or changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample, number
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.decoder.model import soft_cap
from bisect_hooks.decoder.referee import EXACT

ADVICE = "Check that the soft cap is read from the config, and that this kernel applies it."


def attention_caps(sample: Sample, attention: Attention) -> Iterator[Hypothesis]:
    scores = attention.products * attention.spec.attn_scale
    peak = float(np.abs(scores * attention.mask[:, None]).max())
    yield from _caps(
        sample,
        "attention scores",
        attention.spec.attn_softcap,
        peak,
        lambda cap: attention.output(soft_cap(EXACT, scores, cap)),
    )


def logit_caps(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    if sample.rows.tensor != "logits" or not context.spec:
        return
    due, logits = context.spec.logit_softcap, sample.rows.expected
    if due and context.redo:
        logits = context.redo(replace(context.spec, logit_softcap=None), context.weights)[sample.index]
    elif due:
        logits = due * np.arctanh(logits / due)
    yield from _caps(
        sample, "logits", due, float(np.abs(logits).max()), lambda cap: soft_cap(EXACT, logits, cap)
    )


def _caps(
    sample: Sample, what: str, due: float | None, peak: float, output: Callable[[float | None], np.ndarray]
) -> Iterator[Hypothesis]:
    if not 0 < peak < np.inf:
        return
    if due:
        claim = f"{sample.who} leaves out the soft cap of {number(due)} on {what}, which reach {number(peak)}"
        yield Hypothesis("softcap", claim, ADVICE, output(None))
    cap = sample.tune(output, peak / 100, peak * 300)
    model = f"caps them at {number(due)}" if due else "has no cap"
    claim = f"{sample.who} soft-caps {what} at {number(cap)}, where the model {model}"
    yield Hypothesis("softcap", claim, ADVICE, output(cap), 1)
