"""An architecture as loaded, in our words."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rope:
    base: float
    dims: int  # how many of a head's channels are rotated
    interleaved: bool = False  # pairs are neighbours, rather than one channel from each half
    kind: str = "default"  # default, linear, llama3, yarn, dynamic or longrope
    factor: float = 1.0
    original_context: int = 0
    attention_factor: float = 1.0  # multiplies the cosines and sines
    low: float = 0.0  # llama3's low_freq_factor, YaRN's beta_slow
    high: float = 0.0  # llama3's high_freq_factor, YaRN's beta_fast
    truncate: bool = True  # YaRN: round the ramp's ends to whole channels
    short_factors: tuple[float, ...] = ()  # longrope: a divisor per frequency, within the original context
    long_factors: tuple[float, ...] = ()  # and beyond it


@dataclass(frozen=True)
class LayerSpec:
    window: int | None = None  # a token sees this many positions, its own included
    rope: Rope | None = None
    experts: int = 0


@dataclass(frozen=True)
class Spec:
    family: str
    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    layers: tuple[LayerSpec, ...]
    attn_scale: float
    context: int | None = None
    norm: str = "rms"  # or "layer"
    norm_eps: float = 1e-6
    norm_offset: float = 0.0  # added to every norm's weight
    qk_norm: bool = False
    post_norms: bool = False
    activation: str = "silu"  # silu, gelu, gelu_tanh or relu
    gated: bool = True
    attn_softcap: float | None = None
    logit_softcap: float | None = None
    embed_scale: float = 1.0
    learned_positions: bool = False
    tied: bool = False
    top_k: int = 0
    normalize_top_k: bool = True
    # Features that the fields above cannot express. With any, only the sizes and windows can be relied on,
    # and the built-in decoder neither runs nor referees the model.
    unsupported: tuple[str, ...] = ()
