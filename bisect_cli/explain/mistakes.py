"""The mistakes that servers and converters are known to make, as changes to a model's architecture."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bisect_hooks.core.spec import Rope, Spec

USUAL_BASES = (1e4, 1e5, 5e5, 1e6)
USUAL_FACTORS = (2.0, 4.0, 8.0)


@dataclass(frozen=True)
class Mistake:
    kind: str  # of the cause
    words: str  # "the model with ..."
    spec: Spec
    # The same, for an engine. Empty if no key says it.
    config: Mapping[str, Any] = field(default_factory=dict)
    value: float | None = None  # of a mistake that has a size,
    sized: Callable[[float], Mistake] | None = None  # and the same mistake in another size
    partial: tuple[Mistake, ...] = ()  # the same mistake in some of the layers


def mistakes(spec: Spec, length: int, onset: int | None) -> Iterator[Mistake]:
    """Those that would change a sequence of `length` tokens. `onset` is the first wrong position after a right one."""
    yield from _of_rope(spec)
    windows = {layer.window for layer in spec.layers} - {None}
    if any(window and window < length for window in windows):
        yield Mistake("mask", "no sliding window", _with_window(spec, None), {"sliding_window": 1 << 20})
    powers = [1 << power for power in range(2, length.bit_length()) if 1 << power < length][-5:]
    for window in dict.fromkeys([*([onset, onset - 1] if onset and onset > 2 else []), *powers]):
        if window not in windows or len({layer.window for layer in spec.layers}) > 1:
            yield _window(spec, window, everywhere=True)
        if windows and window not in windows and any(layer.window is None for layer in spec.layers):
            yield _window(spec, window, everywhere=False)
    if spec.attn_softcap:
        changed = replace(spec, attn_softcap=None)
        yield Mistake("softcap", "no soft cap on attention", changed, {"attn_logit_softcapping": None})
    if spec.logit_softcap:
        changed = replace(spec, logit_softcap=None)
        yield Mistake("softcap", "no soft cap on the logits", changed, {"final_logit_softcapping": None})
    if abs(spec.attn_scale * spec.head_dim**0.5 - 1) > 1e-3:
        changed = replace(spec, attn_scale=spec.head_dim**-0.5)
        yield Mistake("scale", "attention scaled by the head's size alone", changed)


def _of_rope(spec: Spec) -> Iterator[Mistake]:
    ropes = [layer.rope for layer in sorted(spec.layers, key=lambda layer: bool(layer.window)) if layer.rope]
    if not ropes:
        return
    main = ropes[0]  # of the layers that see everything: those with a window may have their own

    def changed(change: Callable[[Rope], Rope], only: Rope | None = main) -> Spec:
        layers = (
            replace(layer, rope=change(layer.rope)) if layer.rope and only in (None, layer.rope) else layer
            for layer in spec.layers
        )
        return replace(spec, layers=tuple(layers))

    def base(value: float) -> Mistake:
        words = f"a RoPE base of {value:,.0f} in place of {main.base:,.0f}"
        return Mistake(
            "rope", words, changed(lambda rope: replace(rope, base=value)), {"rope_theta": value}, value, base
        )

    def linear(value: float) -> Mistake:
        stretched = changed(lambda rope: Rope(rope.base, rope.dims, rope.interleaved, "linear", value))
        config = {"rope_scaling": {"rope_type": "linear", "factor": value}}
        return Mistake("rope", f"RoPE's positions divided by {value:g}", stretched, config, value, linear)

    yield from (
        base(value) for value in dict.fromkeys((*USUAL_BASES, main.base / 10)) if 1 < value != main.base
    )
    yield from (linear(value) for value in USUAL_FACTORS if (main.kind, main.factor) != ("linear", value))
    if main.kind != "default":
        plain = changed(lambda rope: Rope(rope.base, rope.dims, rope.interleaved))
        yield Mistake("rope", f"RoPE's {main.kind} scaling left out", plain, {"rope_scaling": None})
    if len(set(ropes)) > 1:
        yield Mistake("rope", "one RoPE for all layers", changed(lambda _: main, None))
    yield Mistake(
        "rope",
        "RoPE's other pairing of channels",
        changed(lambda r: replace(r, interleaved=not r.interleaved), None),
    )


def _window(spec: Spec, window: int, everywhere: bool) -> Mistake:
    def sized(value: float) -> Mistake:
        return _window(spec, max(round(value), 1), everywhere)

    if everywhere:
        config = {} if any(layer.window is None for layer in spec.layers) else {"sliding_window": window}
        partial = tuple(_window_in(spec, window, *share) for share in _usual_shares(len(spec.layers)).items())
        words = f"a window of {window} in every layer"
        return Mistake("mask", words, _with_window(spec, window), config, window, sized, partial)
    layers = tuple(replace(layer, window=layer.window and window) for layer in spec.layers)
    words = f"a window of {window} in its sliding layers"
    return Mistake("mask", words, replace(spec, layers=layers), {"sliding_window": window}, window, sized)


def _usual_shares(count: int) -> dict[str, range]:
    """The ways in which architectures give only some of their layers a window."""
    return {
        "its even layers": range(0, count, 2),
        "its odd layers": range(1, count, 2),
        "the first half of its layers": range(count // 2),
        "the second half of its layers": range(count // 2, count),
    }


def _window_in(spec: Spec, window: int, where: str, indices: range) -> Mistake:
    def sized(value: float) -> Mistake:
        return _window_in(spec, max(round(value), 1), where, indices)

    layers = tuple(
        replace(layer, window=window if index in indices else None) for index, layer in enumerate(spec.layers)
    )
    words = f"a window of {window} in {where}"
    return Mistake("mask", words, replace(spec, layers=layers), value=window, sized=sized)


def _with_window(spec: Spec, window: int | None) -> Spec:
    return replace(spec, layers=tuple(replace(layer, window=window) for layer in spec.layers))
