"""A layer's operations in float64, each with the ways in which it can go wrong.

They share no code with the referee or the judge. Unchanged, they measure the healthy engine's own error.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import erf, expit, softmax

from bisect_hooks.core.formats import round_to
from bisect_hooks.core.names import NORMS
from bisect_hooks.core.spec import Spec

ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}
_INPUTS = {
    **dict.fromkeys(("q", "k", "v"), "attn_norm"),
    **dict.fromkeys(("gate", "up"), "mlp_norm"),
    **{
        "attn_norm": "in",
        "final_norm": "in",
        "q_norm": "q",
        "k_norm": "k",
        "attn_out": "attn",
        "mlp_out": "act",
    },
    **{"post_attn_norm": "attn_out", "post_mlp_norm": "mlp_out"},
}


@dataclass
class Operations:
    """One layer of one sequence, or what lies outside the layers."""

    spec: Spec
    layer: int | None
    dtype: str
    weights: Mapping[str, np.ndarray]
    seen: dict[str, np.ndarray] = field(default_factory=dict)  # [position, channel], as they flowed on
    positions: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # of the pass under way

    def make(self, tensor: str, gain: float = 1.0, noise: float = 0.0, **change: Any) -> np.ndarray:
        if tensor in NORMS:
            made = self._norm(tensor, **change)
        elif tensor.endswith("_rope"):
            made = self._rope(tensor[0], **change)
        elif tensor == "mlp_out" and self.spec.layers[self.layer or 0].experts:
            made = self._experts(**change)
        elif tensor in _INPUTS:
            made = self._linear(tensor, **change)
        else:
            made = {"attn": self._attention, "act": self._activate, "embed": self._embed}[tensor](**change)
        wobble = np.random.default_rng(0).standard_normal(made.shape[1])
        return gain * made + noise * wobble * np.sqrt(np.square(made).mean(1, keepdims=True))

    def _all(self, *names: str) -> np.ndarray:
        return next(self.seen[name] for name in names if name in self.seen)

    def _now(self, *names: str) -> np.ndarray:
        return self._all(*names)[self.positions]

    def _embed(self) -> np.ndarray:
        rows = self.weights["embed"][self._now("tokens")] * self.spec.embed_scale
        return rows + self.weights["embed.positions"][self.positions] if self.spec.learned_positions else rows

    def _norm(self, name: str, eps: float = 0, offset: float = 0, narrow_squares: bool = False) -> np.ndarray:
        if name == "mlp_norm":
            x = round_to(self._now("in") + self._now("post_attn_norm", "attn_out"), self.dtype).astype(float)
        else:
            x = self._now(_INPUTS[name])
        weight = self.weights[name] + self.spec.norm_offset + offset
        x = x.reshape(len(x), -1, len(weight))
        x = x - x.mean(-1, keepdims=True) if self.spec.norm == "layer" else x
        squares = np.where(narrow_squares & (x * x > 65504), np.inf, x * x)
        x = x / np.sqrt(squares.mean(-1, keepdims=True) + (eps or self.spec.norm_eps))
        return (x * weight + self.weights.get(f"{name}.bias", 0)).reshape(len(x), -1)

    def _linear(self, name: str, dropped: int = 0) -> np.ndarray:
        x, weight = self._now(_INPUTS[name]), self.weights[name]
        kept = x.shape[1] - dropped
        return x[:, :kept] @ weight[:, :kept].T + self.weights.get(f"{name}.bias", 0)

    def _rope(
        self, of: str, base: float = 1, other_pairs: bool = False, shift: int = 0, angles_in: str = ""
    ) -> np.ndarray:
        rope = self.spec.layers[self.layer or 0].rope
        assert rope and rope.kind in ("default", "linear") and rope.dims == self.spec.head_dim
        x = self._now(f"{of}_norm", of).reshape(len(self.positions), -1, rope.dims)
        pairs = np.arange(rope.dims // 2)
        angles = (
            (self.positions[:, None] + shift) * (rope.base * base) ** (-2 * pairs / rope.dims) / rope.factor
        )
        angles = round_to(angles, angles_in).astype(float) if angles_in else angles
        real, imaginary = (
            (2 * pairs, 2 * pairs + 1) if rope.interleaved != other_pairs else (pairs, pairs + len(pairs))
        )
        turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)[:, None]
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x.reshape(len(x), -1)

    def _attention(
        self, scale: float = 1, cap: float = 1, ahead: int = 0, wider: int = 0, heads_in_turn: bool = False
    ) -> np.ndarray:
        spec, length = self.spec, self.positions.max() + 1
        heads = np.arange(spec.heads)
        owners = heads % spec.kv_heads if heads_in_turn else heads // (spec.heads // spec.kv_heads)
        q = self._now("q_rope", "q").reshape(-1, spec.heads, spec.head_dim)
        keys, values = (
            self._all(*names)[:length].reshape(length, -1, spec.head_dim)[:, owners]
            for names in (("k_rope", "k"), ("v",))
        )
        scores = np.einsum("phd,khd->hpk", q, keys) * spec.attn_scale * scale
        if spec.attn_softcap and np.isfinite(cap):
            scores = spec.attn_softcap * cap * np.tanh(scores / (spec.attn_softcap * cap))
        age, window = self.positions[:, None] - np.arange(length), spec.layers[self.layer or 0].window
        visible = (age >= -ahead) & (age < (window + wider if window else np.inf))
        visible[:, 0] |= ~visible.any(1)
        weights = softmax(np.where(visible, scores, -np.inf), axis=-1)
        return np.einsum("hpk,khd->phd", weights, values).reshape(len(q), -1)

    def _activate(self, function: str = "") -> np.ndarray:
        activation = ACTIVATIONS[function or self.spec.activation]
        return (
            activation(self._now("gate")) * self._now("up")
            if self.spec.gated
            else activation(self._now("up"))
        )

    def _experts(self, more: int = 0) -> np.ndarray:
        x, shares = self._now("mlp_norm"), softmax(self._now("router"), axis=1)
        ranks = np.argsort(np.argsort(-shares, axis=1, kind="stable"), axis=1)
        shares = np.where(ranks < self.spec.top_k + more, shares, 0)
        shares = shares / shares.sum(1, keepdims=True) if self.spec.normalize_top_k else shares
        gate, up = (np.einsum("pi,eoi->peo", x, self.weights[name]) for name in ("gate", "up"))
        inner = ACTIVATIONS[self.spec.activation](gate) * up
        return np.einsum("pe,pei,eoi->po", shares, inner, self.weights["mlp_out"], optimize=True)
