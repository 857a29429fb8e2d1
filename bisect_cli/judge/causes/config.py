"""A side that loaded another architecture than the referee's, or routes to its experts in another way."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample, number
from bisect_cli.judge.causes.spans import unrecorded, with_layer
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.spec import Spec

# Those that change no shape, so that the same weights still fit.
_FIELDS = (
    "attn_scale",
    "norm",
    "norm_eps",
    "norm_offset",
    "activation",
    "attn_softcap",
    "logit_softcap",
    "embed_scale",
    "top_k",
    "normalize_top_k",
)


def loaded_otherwise(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    if not (context.redo and context.spec and context.loaded) or context.loaded.unsupported:
        return
    for words, spec in _differences(context.spec, context.loaded, sample.rows.layer):
        advice = "Check how this engine, in this release, reads the model's config."
        values = context.redo(spec, context.weights)[sample.index]
        yield Hypothesis("config", f"{sample.who} loaded {words}", advice, values)


def routings(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    spec, who = context.spec, sample.who
    if not (context.redo and spec and "router" in context.tensors):
        return
    if "mlp_out" not in (sample.rows.tensor, *unrecorded(context)):
        return
    verb = "does not normalise" if spec.normalize_top_k else "normalises"
    changes = {
        f"{who} {verb} the shares of the chosen experts": replace(
            spec, normalize_top_k=not spec.normalize_top_k
        )
    }
    experts = context.tensors["router"].shape[1]
    for k in sorted({1, 2, spec.top_k - 1, spec.top_k + 1, experts} - {0, spec.top_k, experts + 1}):
        changes[f"{who} routes each token to {k} of the experts, not {spec.top_k}"] = replace(spec, top_k=k)
    for claim, changed in changes.items():
        values = context.redo(changed, context.weights)[sample.index]
        yield Hypothesis("config", claim, "Compare the router's settings with the model's config.", values)


def _differences(spec: Spec, loaded: Spec, layer: int | None) -> Iterator[tuple[str, Spec]]:
    for field in _FIELDS:
        if getattr(loaded, field) != getattr(spec, field):
            yield _words(field, loaded, spec), replace(spec, **{field: getattr(loaded, field)})
    if layer is None or layer >= len(loaded.layers):
        return
    due, own = spec.layers[layer], loaded.layers[layer]
    if own.window != due.window:
        yield _words("window", own, due), with_layer(spec, layer, window=own.window)
    if own.rope and due.rope and own.rope != due.rope and own.rope.dims <= spec.head_dim:
        fields = [field for field, value in vars(own.rope).items() if value != getattr(due.rope, field)]
        words = "; ".join(f"rope.{_words(field, own.rope, due.rope)}" for field in fields[:3])
        yield words, with_layer(spec, layer, rope=own.rope)


def _words(field: str, own: object, due: object) -> str:
    first, second = _shown(getattr(own, field)), _shown(getattr(due, field))
    return f"{field} as {first}, not {second}" if first != second else f"{field} with other values"


def _shown(value: object) -> str:
    if isinstance(value, float):
        return number(value)
    return "a list" if isinstance(value, tuple) else str(value).lower()
