"""The kinds of faulty operation, each drawn by seed for a given model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from benchmarks.accuracy.injection import Injection
from benchmarks.accuracy.operations import ACTIVATIONS
from bisect_hooks.core.spec import LayerSpec, Spec

ROPES = ("q_rope", "k_rope")


@dataclass(frozen=True)
class Draw:
    random: Random
    spec: Spec
    layer: int
    length: int  # positions that the run reaches

    def size(self, low: float = 0.003, high: float = 0.5) -> float:
        return float(f"{math.exp(self.random.uniform(math.log(low), math.log(high))):.2g}")

    def one_of(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def norm(self) -> str:
        extra = ("q_norm", "k_norm") * self.spec.qk_norm + (
            "post_attn_norm",
            "post_mlp_norm",
        ) * self.spec.post_norms
        return self.one_of("attn_norm", "mlp_norm", *extra)

    def linear(self) -> str:
        dense = () if self.spec.layers[self.layer].experts else ("up", "mlp_out")
        return self.one_of("q", "k", "v", "attn_out", *dense)

    def fault(
        self, tensors: str | tuple[str, ...], causes: str, size: float | None = None, **change: Any
    ) -> Injection:
        """Half of the faults are there from the first token, and the rest start anywhere."""
        start = self.one_of(0, self.random.randrange(self.length))
        names = (tensors,) if isinstance(tensors, str) else tensors
        return Injection(self.layer, names, change, tuple(causes.split()), range(start, self.length), size)

    def scaled(
        self, tensors: str | tuple[str, ...], causes: str, key: str = "gain", **sizes: float
    ) -> Injection:
        size = self.size(**sizes)
        return self.fault(tensors, causes, size, **{key: self.one_of(1 + size, 1 / (1 + size))})


@dataclass(frozen=True)
class Kind:
    draw: Callable[[Draw], Injection]
    fits: Callable[[Spec, LayerSpec], object] = lambda spec, layer: True


def _one_row(d: Draw) -> Injection:
    size, row = d.size(), d.random.randrange(d.length)
    return replace(d.fault(d.one_of(d.linear(), "attn"), "", size, noise=size), rows=range(row, row + 1))


def _ragged_tail(d: Draw) -> Injection:
    """The rows past the last whole tile of eight lose the end of their sum."""
    fault = d.fault(d.linear(), "", dropped=d.one_of(1, 2, 4, 8))
    return replace(fault, rows=range((d.length - 4) // 8 * 8, d.length))


def _activation(d: Draw) -> Injection:
    return d.fault(
        "act", "activation", function=d.one_of(*(f for f in ACTIVATIONS if f != d.spec.activation))
    )


def _rotates(spec: Spec, layer: LayerSpec) -> object:
    return layer.rope


KINDS = {
    "norm weight": Kind(lambda d: d.scaled(d.norm(), "norm scale")),
    "norm epsilon": Kind(
        lambda d: d.fault(d.norm(), "norm", eps=d.spec.norm_eps * d.one_of(10, 100, 1e3, 1e4))
    ),
    "norm offset": Kind(lambda d: d.fault(d.norm(), "norm", offset=-1 if d.spec.norm_offset else 1)),
    "attention scale": Kind(lambda d: d.scaled("attn", "scale", "scale", low=0.01, high=1)),
    "soft cap": Kind(
        lambda d: d.fault("attn", "softcap", cap=d.one_of(math.inf, 0.6, 2)),
        lambda spec, _: spec.attn_softcap,
    ),
    "activation function": Kind(_activation, lambda _, layer: not layer.experts),
    "RoPE base": Kind(lambda d: d.scaled(ROPES, "rope", "base", low=0.1, high=100), _rotates),
    "RoPE style": Kind(lambda d: d.fault(ROPES, "rope layout", other_pairs=True), _rotates),
    "RoPE offset": Kind(lambda d: d.fault(ROPES, "rope", shift=d.one_of(-1, 1, 2, 16)), _rotates),
    "RoPE precision": Kind(
        lambda d: d.fault(ROPES, "rope precision", angles_in=d.one_of("bfloat16", "float16")), _rotates
    ),
    "mask off by one": Kind(lambda d: d.fault("attn", "mask", ahead=d.one_of(-1, 1))),
    "window off by one": Kind(
        lambda d: d.fault("attn", "mask", wider=d.one_of(-1, 1)), lambda _, layer: layer.window
    ),
    "GQA head mapping": Kind(
        lambda d: d.fault("attn", "layout", heads_in_turn=True),
        lambda spec, _: 1 < spec.kv_heads < spec.heads,
    ),
    "one row": Kind(_one_row),
    "ragged tail": Kind(_ragged_tail),
    "router top-k": Kind(
        lambda d: d.fault("mlp_out", "router config", more=d.one_of(-1, 1)), lambda _, layer: layer.experts
    ),
    "routed scale": Kind(
        lambda d: d.scaled("mlp_out", "scale router", high=1.5), lambda _, layer: layer.experts
    ),
    "embedding scale": Kind(lambda d: replace(d.scaled("embed", "scale", high=8), layer=None)),
}


def draw(kind: str, random: Random, spec: Spec, length: int) -> Injection | None:
    """None if the model has no such operation."""
    layers = [index for index, layer in enumerate(spec.layers) if KINDS[kind].fits(spec, layer)]
    return KINDS[kind].draw(Draw(random, spec, random.choice(layers), length)) if layers else None
