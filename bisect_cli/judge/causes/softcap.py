"""A soft cap on attention scores or logits that is left out, added or changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.trial import Hypothesis, Trial, number
from bisect_cli.judge.faults import Scene
from bisect_hooks.decoder.model import soft_cap
from bisect_hooks.decoder.referee import EXACT

ADVICE = "Check that the soft cap is read from the config, and that this kernel applies it."


def attention_caps(trial: Trial, attention: Attention) -> Iterator[Hypothesis]:
    scores = attention.products * attention.spec.attn_scale
    peak = float(np.abs(scores * attention.mask[:, None]).max())
    yield from _caps(
        trial,
        "attention scores",
        attention.spec.attn_softcap,
        peak,
        lambda cap: attention.output(soft_cap(EXACT, scores, cap)),
    )


def logit_caps(scene: Scene, trial: Trial) -> Iterator[Hypothesis]:
    if trial.rows.tensor != "logits" or not scene.spec:
        return
    due, logits = scene.spec.logit_softcap, trial.rows.expected
    if due and scene.redo:
        logits = scene.redo(replace(scene.spec, logit_softcap=None), scene.weights)[trial.index]
    elif due:
        logits = due * np.arctanh(logits / due)
    yield from _caps(
        trial, "logits", due, float(np.abs(logits).max()), lambda cap: soft_cap(EXACT, logits, cap)
    )


def _caps(
    trial: Trial, what: str, due: float | None, peak: float, output: Callable[[float | None], np.ndarray]
) -> Iterator[Hypothesis]:
    if not 0 < peak < np.inf:
        return
    if due:
        claim = f"{trial.who} leaves out the soft cap of {number(due)} on {what}, which reach {number(peak)}"
        yield Hypothesis("softcap", claim, ADVICE, output(None))
    cap = trial.tune(output, peak / 100, peak * 300)
    model = f"caps them at {number(due)}" if due else "has no cap"
    claim = f"{trial.who} soft-caps {what} at {number(cap)}, where the model {model}"
    yield Hypothesis("softcap", claim, ADVICE, output(cap), 1)
