"""The decoder on JAX: its number formats, and one layer with its cache as a function that can be jitted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.names import CACHES
from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder import cache, model
from bisect_hooks.decoder.quantize import Quantized, dequantize
from bisect_hooks.engines.jax.arrays import Joined

Caches = tuple[cache.Slots, cache.Slots]
# XLA may otherwise keep a float16 value in float32, and hide the very overflow that the user asked to see.
_jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


@dataclass(frozen=True)
class Formats:
    dtype: str
    norm_dtype: str = "float32"
    attention: str = "default"
    kept: frozenset[str] = frozenset()  # the tensors that are made in float32 whatever the above say
    xp: Any = jnp

    def of(self, name: str) -> str:
        return "float32" if name in self.kept else self.dtype

    def within(self, name: str) -> str:
        if name in self.kept:
            return "float32"
        if name == "attn":
            return self.dtype if self.attention == "eager" else "float32"
        return self.norm_dtype if name.endswith("norm") else "float32"

    def narrowest(self, name: str) -> str:
        return coarsest((self.of(name), self.within(name)))

    def wide(self, x: Any) -> Any:
        return x.astype(jnp.float32)

    def store(self, name: str, x: Any) -> Any:
        return x.astype(self.of(name))

    def inside(self, name: str, x: Any) -> Any:
        return x.astype(self.within(name))

    def project(self, name: str, x: Any, weight: Any) -> Any:
        if isinstance(weight, Quantized):
            weight = dequantize(jnp, weight).astype(self.dtype)
        operands = self.store(name, x), self.store(name, weight)
        by_expert = "ti,eoi->eto" if x.ndim == 2 else "eti,eoi->eto"  # at first all get the same tokens
        equation = "...i,oi->...o" if weight.ndim == 2 else by_expert
        return jnp.einsum(equation, *operands, preferred_element_type=jnp.float32)

    def erf(self, x: Any) -> Any:
        return jax.lax.erf(x)


def layer(
    m: Formats,
    spec: Spec,
    index: int,
    tap: model.ModelTap,
    w: Any,
    x: Any,
    slots: Caches,
    positions: Any,
    turn: Any,
) -> tuple[Any, Caches]:
    """`x` is [batch, row, hidden] and `positions` [batch, row]. The tap sees the whole cache, after the write."""
    updated = list(slots)

    def attend(q: Any, *new: Any) -> Any:
        held = []
        for which, name in enumerate(CACHES):
            updated[which] = cache.write(updated[which], positions, new[which])
            stored = cache.read(updated[which])
            held.append(tap(name, stored))
            if held[which] is not stored:
                updated[which] = cache.encode(updated[which], held[which])
        mask = model.visible(spec.layers[index].window, positions, jnp.arange(held[0].shape[1]))
        if m.attention != "sdpa":
            return model.attention(m, spec, q, held[0], held[1], mask)
        heads = (model.by_head(spec, m.wide(part)) for part in (q, *held))
        mixed = jax.nn.dot_product_attention(*heads, mask=mask[:, None], scale=spec.attn_scale)
        return mixed.reshape(q.shape)

    x = model.layer(m, spec, index, w, x, turn, attend, tap)
    return x, (updated[0], updated[1])


@functools.lru_cache(maxsize=256)
def jitted_layer(
    m: Formats, spec: Spec, index: int, wanted: frozenset[str], joined: bool
) -> Callable[..., Any]:
    """Also returns the `wanted` tensors. Layers that are alike share one of these, so each kind compiles once."""

    def run(w: Any, x: Any, slots: Caches, positions: Any, turn: Any) -> tuple[Any, Caches, Any]:
        seen = {}

        def keep(name: str, value: Any) -> Any:
            if name in wanted:
                seen[name] = value
            return value

        x, slots = layer(m, spec, index, keep, w, x, slots, positions, turn)
        return x, slots, Joined.of(seen) if joined else seen

    return _jit(run, donate_argnums=2)


embed = _jit(model.embed, static_argnums=(0, 1))
norm = _jit(model.norm, static_argnums=(0, 1, 3))
logits = _jit(model.logits, static_argnums=(0, 1))
