"""Another activation function."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.decoder.model import activate
from bisect_hooks.decoder.referee import EXACT

ADVICE = "Check the activation that the config names, and which function the engine maps that name to."
NAMES = {"silu": "SiLU", "gelu": "the exact GELU", "gelu_tanh": "the tanh form of GELU", "relu": "ReLU"}


def activations(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    if sample.rows.tensor != "act" or "up" not in context.tensors:
        return
    up, gated = sample.take(context.tensors, "up"), "gate" in context.tensors
    x, factor = (sample.take(context.tensors, "gate"), up) if gated else (up, np.ones_like(up))
    if x.shape != factor.shape:
        return
    outputs = {name: values * factor for name, values in _functions(x).items()}
    right = [name for name, values in outputs.items() if sample.is_referee(values)]
    if not right:
        return
    due = min(right, key=lambda name: float(np.abs(outputs[name] - sample.rows.expected).max()))
    for name, values in outputs.items():
        yield Hypothesis(
            "activation", f"{sample.who} applies {name} where the model has {due}", ADVICE, values
        )
    if gated:
        claim = f"{sample.who} applies {due} to up instead of gate"
        yield Hypothesis("activation", claim, "Check the order of gate and up.", _functions(up)[due] * x)


def _functions(x: np.ndarray) -> dict[str, np.ndarray]:
    return {name: activate(EXACT, kind, x) for kind, name in NAMES.items()} | {
        "the sigmoid form of GELU": activate(EXACT, "silu", 1.702 * x) / 1.702,
        "squared ReLU": np.square(np.maximum(x, 0)),
        "a sigmoid": 1 / (1 + np.exp(-x)),
        "no activation": x,
    }
