"""The decoder. It is written against an array namespace, so the engine and the referee run the same lines.

Activations are [..., position, channel], heads side by side. Every named tensor passes through
`x = tap(name, x)`. The cache, sharding and quantisation are applied from outside.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from bisect_hooks.core.spec import Rope, Spec

Array = Any
Weights = Mapping[str, Array]
ModelTap = Callable[[str, Array], Array]
Attend = Callable[[Array, Array, Array], Array]  # this pass's q, k and v to `attn`, over whatever is cached


class Math(Protocol):
    """Where the arithmetic is done, and in which formats."""

    @property
    def xp(self) -> Any: ...

    def wide(self, x: Array) -> Array:
        """To float32."""

    def store(self, name: str, x: Array) -> Array:
        """To the format in which the tensor `name` is kept."""

    def inside(self, name: str, x: Array) -> Array:
        """To the format in which the norm or attention `name` works."""

    def project(self, name: str, x: Array, weight: Array) -> Array:
        """`x` [..., in] times the transpose of `weight` [..., out, in], summed in float32."""

    def erf(self, x: Array) -> Array: ...


def embed(m: Math, spec: Spec, w: Weights, tokens: Array, positions: Array) -> Array:
    x = m.wide(w["embed"][tokens]) * spec.embed_scale
    if spec.learned_positions:
        x = x + m.wide(w["embed.positions"][positions])
    return m.store("embed", x)


def layer(
    m: Math, spec: Spec, index: int, w: Weights, x: Array, turn: Any, attend: Attend, tap: ModelTap
) -> Array:
    """`turn` is RoPE's cosines and sines, each [..., position, pair]."""
    x = m.store("out", m.wide(x) + attention_block(m, spec, index, w, x, turn, attend, tap))
    return tap("out", m.store("out", m.wide(x) + mlp_block(m, spec, index, w, x, tap)))


def logits(m: Math, spec: Spec, w: Weights, x: Array) -> Array:
    return m.store("logits", soft_cap(m, m.wide(linear(m, w, "logits", x)), spec.logit_softcap))


def attention_block(
    m: Math, spec: Spec, index: int, w: Weights, x: Array, turn: Any, attend: Attend, tap: ModelTap
) -> Array:
    x = tap("attn_norm", norm(m, spec, w, "attn_norm", x))
    q, k, v = (tap(name, linear(m, w, name, x)) for name in ("q", "k", "v"))
    if spec.qk_norm:
        q = tap("q_norm", norm(m, spec, w, "q_norm", by_head(spec, q)).reshape(q.shape))
        k = tap("k_norm", norm(m, spec, w, "k_norm", by_head(spec, k)).reshape(k.shape))
    if rope := spec.layers[index].rope:
        q = tap("q_rope", m.store("q_rope", rotate(m, spec, rope, q, turn)))
        k = tap("k_rope", m.store("k_rope", rotate(m, spec, rope, k, turn)))
    x = tap("attn", m.store("attn", attend(q, k, v)))
    x = tap("attn_out", linear(m, w, "attn_out", x))
    return tap("post_attn_norm", norm(m, spec, w, "post_attn_norm", x)) if spec.post_norms else x


def mlp_block(m: Math, spec: Spec, index: int, w: Weights, x: Array, tap: ModelTap) -> Array:
    x = tap("mlp_norm", norm(m, spec, w, "mlp_norm", x))
    if spec.layers[index].experts:
        shares = route(m, spec, tap("router", linear(m, w, "router", x)))
        x = tap("mlp_out", experts(m, spec, w, x, shares))
    else:
        x = tap("mlp_out", mlp(m, spec, w, x, tap))
    return tap("post_mlp_norm", norm(m, spec, w, "post_mlp_norm", x)) if spec.post_norms else x


def mlp(m: Math, spec: Spec, w: Weights, x: Array, tap: ModelTap) -> Array:
    if spec.gated:
        gate, up = tap("gate", linear(m, w, "gate", x)), tap("up", linear(m, w, "up", x))
        x = activate(m, spec.activation, m.wide(gate)) * up
    else:
        x = activate(m, spec.activation, m.wide(tap("up", linear(m, w, "up", x))))
    return linear(m, w, "mlp_out", tap("act", m.store("act", x)))


def route(m: Math, spec: Spec, router: Array) -> Array:
    """[..., expert]: each expert's share of a token, zero outside the top k."""
    xp, router = m.xp, m.wide(router)
    rank = xp.argsort(xp.argsort(-router, axis=-1, stable=True), axis=-1)
    shares = xp.where(rank < spec.top_k, softmax(m, router), 0)
    return shares / shares.sum(-1, keepdims=True) if spec.normalize_top_k else shares


def experts(m: Math, spec: Spec, w: Weights, x: Array, shares: Array) -> Array:
    """Where shapes must be fixed, every expert runs on every token: plain, and slow when there are many."""
    if m.xp is np:
        return m.store("mlp_out", chosen_experts(m, spec, w, x, shares))
    outputs = mlp(m, spec, w, x.reshape(-1, x.shape[-1]), lambda _, inner: inner)  # [expert, token, hidden]
    shares = shares.reshape(-1, shares.shape[-1]).T[..., None]
    return m.store("mlp_out", m.xp.where(shares == 0, 0, shares * outputs).sum(0).reshape(x.shape))


def chosen_experts(m: Math, spec: Spec, w: Weights, x: Array, shares: Array) -> Array:
    """Each expert on its own tokens. One that no token chose is never read."""
    tokens, shares = x.reshape(-1, x.shape[-1]), shares.reshape(-1, shares.shape[-1])
    stacks = [name for name in w if name.removesuffix(".bias") in ("gate", "up", "mlp_out")]
    total = np.zeros(tokens.shape, np.float32)
    for expert in np.flatnonzero(shares.any(0)):
        own, rows = {name: w[name][expert] for name in stacks}, np.flatnonzero(shares[:, expert])
        total[rows] += shares[rows, expert, None] * mlp(m, spec, own, tokens[rows], lambda _, inner: inner)
    return total.reshape(x.shape)


def linear(m: Math, w: Weights, name: str, x: Array) -> Array:
    x = m.project(name, x, w[name])
    return m.store(name, x + m.wide(w[f"{name}.bias"]) if f"{name}.bias" in w else x)


def norm(m: Math, spec: Spec, w: Weights, name: str, x: Array) -> Array:
    x = m.inside(name, x)
    if spec.norm == "layer":
        x = x - x.mean(-1, keepdims=True)
    x = m.wide(x / m.xp.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + spec.norm_eps))
    x = x * (m.wide(w[name]) + spec.norm_offset)
    return m.store(name, x + m.wide(w[f"{name}.bias"]) if f"{name}.bias" in w else x)


def activate(m: Math, kind: str, x: Array) -> Array:
    if kind == "silu":
        return x / (1 + m.xp.exp(m.xp.minimum(-x, 80)))
    if kind == "gelu":
        return 0.5 * x * (1 + m.erf(x / math.sqrt(2)))
    if kind == "gelu_tanh":
        return 0.5 * x * (1 + m.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return m.xp.maximum(x, 0)


def rotate(m: Math, spec: Spec, rope: Rope, x: Array, turn: Any) -> Array:
    heads, half = by_head(spec, m.wide(x)), rope.dims // 2
    cos, sin = (part[..., None, :] for part in turn)
    if rope.interleaved:
        first, second = heads[..., 0 : rope.dims : 2], heads[..., 1 : rope.dims : 2]
    else:
        first, second = heads[..., :half], heads[..., half : rope.dims]
    pairs = [first * cos - second * sin, second * cos + first * sin]
    turned = m.xp.stack(pairs, axis=-1 if rope.interleaved else -2).reshape(*heads.shape[:-1], rope.dims)
    return m.xp.concatenate([turned, heads[..., rope.dims :]], axis=-1).reshape(x.shape)


def visible(window: int | None, positions: Array, key_positions: Array) -> Array:
    """[..., position, key]: causal, and within the window."""
    age = positions[..., None] - key_positions
    return age >= 0 if window is None else (age >= 0) & (age < window)


def attention(m: Math, spec: Spec, q: Array, keys: Array, values: Array, mask: Array) -> Array:
    return mix(m, spec, attention_weights(m, scores(m, spec, q, keys), mask), values)


def scores(m: Math, spec: Spec, q: Array, keys: Array) -> Array:
    """[..., kv head, head of its group, position, key]"""
    q = m.xp.moveaxis(m.wide(q).reshape(*q.shape[:-1], spec.kv_heads, -1, spec.head_dim), -4, -2)
    keys = m.xp.moveaxis(by_head(spec, m.wide(keys)), -3, -1)
    products = (q.reshape(*q.shape[:-3], -1, spec.head_dim) @ keys).reshape(*q.shape[:-1], -1)
    return soft_cap(m, m.wide(m.inside("attn", products * spec.attn_scale)), spec.attn_softcap)


def attention_weights(m: Math, scores: Array, mask: Array) -> Array:
    return softmax(m, m.xp.where(mask[..., None, None, :, :], scores, -1e30))


def mix(m: Math, spec: Spec, weights: Array, values: Array) -> Array:
    values = m.xp.moveaxis(by_head(spec, m.wide(values)), -3, -2)
    mixed = weights.reshape(*weights.shape[:-3], -1, weights.shape[-1]) @ values
    mixed = m.xp.moveaxis(mixed.reshape(*weights.shape[:-1], spec.head_dim), -2, -4)
    return mixed.reshape(*mixed.shape[:-3], -1)


def softmax(m: Math, x: Array) -> Array:
    x = m.xp.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def soft_cap(m: Math, x: Array, cap: float | None) -> Array:
    return cap * m.xp.tanh(x / cap) if cap else x


def by_head(spec: Spec, x: Array) -> Array:
    return x.reshape(*x.shape[:-1], -1, spec.head_dim)
