"""Faults in an operation whose output was not recorded, which show only at the end of its span."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bisect_cli.judge.allowance import operands
from bisect_cli.judge.causes import activation, norm, softcap
from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample, number
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.names import NORMS
from bisect_hooks.core.spec import Spec


def unrecorded(context: FaultContext) -> list[str]:
    """The tensors that the referee made itself, on the way from the side's own to the culprit."""
    found, waiting = [], [context.compared.tensor]
    while waiting:
        for name in operands(waiting.pop(), context.tensors):
            if name in context.unrecorded and name not in found:
                found.append(name)
                waiting.append(name)
    return found


def with_layer(spec: Spec, layer: int, **changes: Any) -> Spec:
    return replace(
        spec, layers=(*spec.layers[:layer], replace(spec.layers[layer], **changes), *spec.layers[layer + 1 :])
    )


def span_faults(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    if context.redo and context.spec:
        for kind, change, advice, spec in _changes(context, context.spec):
            yield Hypothesis(
                kind, f"{sample.who} {change}", advice, context.redo(spec, context.weights)[sample.index]
            )


def _changes(context: FaultContext, spec: Spec) -> Iterator[tuple[str, str, str, Spec]]:
    inside, layer = set(unrecorded(context)), context.compared.layer
    if inside & set(NORMS):
        for change in (1, -1):
            words = norm.offset_words(spec.norm_offset, change)
            yield "norm", words, norm.OFFSET, replace(spec, norm_offset=spec.norm_offset + change)
        for eps in (eps for eps in (1e-5, 1e-6) if eps != spec.norm_eps):
            words = f"has an epsilon of {eps:.2g} in its norm, not {spec.norm_eps:.2g}"
            yield "norm", words, norm.EPSILON, replace(spec, norm_eps=eps)
    if layer is None:
        return
    own = spec.layers[layer]
    if "act" in inside or (own.experts and "mlp_out" in (*inside, context.compared.tensor)):
        for kind, name in activation.NAMES.items():
            if kind != spec.activation:
                words = f"applies {name} where the model has {activation.NAMES[spec.activation]}"
                yield "activation", words, activation.ADVICE, replace(spec, activation=kind)
    if own.rope and "q_rope" in inside:
        other = with_layer(spec, layer, rope=replace(own.rope, interleaved=not own.rope.interleaved))
        yield "rope", "pairs other channels in RoPE than the model", "Check RoPE's style.", other
    if own.window and "attn" in inside:
        words, advice = f"ignores the sliding window of {own.window:,}", "Check that this kernel applies it."
        yield "mask", words, advice, with_layer(spec, layer, window=None)
    if spec.attn_softcap and "attn" in inside:
        words = f"leaves out the soft cap of {number(spec.attn_softcap)} on attention scores"
        yield "softcap", words, softcap.ADVICE, replace(spec, attn_softcap=None)
