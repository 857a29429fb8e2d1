"""A port of examples/tiny-hybrid with names and borders of its own, and one mistake. See docs/porting.md."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F


class Norm(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = nn.Parameter(gain)

    def forward(self, x):
        return F.rms_norm(x, self.gain.shape, self.gain, 1e-6)


class Dense(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.w = nn.Parameter(weight.T)

    def forward(self, x):
        return x @ self.w


class DeltaRule(nn.Module):
    def __init__(self, config, take):
        super().__init__()
        self.heads = config.linear_num_value_heads
        self.qkv, self.z, self.a, self.b = (
            Dense(take(f"in_proj_{n}.weight")) for n in ("qkv", "z", "a", "b")
        )
        self.taps, self.log_rate, self.dt = map(
            nn.Parameter, map(take, ("conv1d.weight", "A_log", "dt_bias"))
        )
        self.head_norm, self.project = Norm(take("norm.weight")), Dense(take("out_proj.weight"))

    def forward(self, x):
        mixed = F.conv1d(F.pad(self.qkv(x).mT, (self.taps.shape[2] - 1, 0)), self.taps, groups=len(self.taps))
        q, k, v = F.silu(mixed.mT).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k = (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6) for t in (q, k))
        decay = torch.exp(-self.log_rate.exp() * F.softplus(self.a(x) + self.dt))
        beta = F.silu(self.b(x))
        state, rows = x.new_zeros(len(x), self.heads, k.shape[-1], v.shape[-1]), []
        for t in range(x.shape[1]):
            state = state * decay[:, t, :, None, None]
            news = (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)) * beta[:, t, :, None]
            state = state + k[:, t, :, :, None] * news[:, :, None]
            rows.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * k.shape[-1] ** -0.5)
        return self.project(self.head_norm(torch.stack(rows, 1)).flatten(2) * F.silu(self.z(x)))


class Attention(nn.Module):
    def __init__(self, config, take):
        super().__init__()
        self.width, rope = config.head_dim, config.rope_parameters
        self.rotated = int(self.width * rope["partial_rotary_factor"])
        self.rates = rope["rope_theta"] ** -(torch.arange(0, self.rotated, 2) / self.rotated)
        self.wq, self.wk, self.wv, self.wo = (Dense(take(f"{n}_proj.weight")) for n in "qkvo")
        self.nq, self.nk = (Norm(1 + take(f"{n}_norm.weight")) for n in "qk")

    def rotate(self, x):
        angles = (torch.arange(x.shape[1])[:, None] * self.rates)[:, None]
        first, second = x[..., : self.rotated].chunk(2, -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., self.rotated :]], -1)

    def forward(self, x):
        q, gate = self.wq(x).unflatten(-1, (-1, 2 * self.width)).chunk(2, -1)
        k, v = (t.unflatten(-1, (-1, self.width)) for t in (self.wk(x), self.wv(x)))
        parts = (t.transpose(1, 2) for t in (self.rotate(self.nq(q)), self.rotate(self.nk(k)), v))
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True).transpose(1, 2)
        return self.wo((mixed * gate.sigmoid()).flatten(2))


class Block(nn.Module):
    def __init__(self, config, kind, take):
        super().__init__()
        mixer, prefix = (Attention, "self_attn") if kind == "full_attention" else (DeltaRule, "linear_attn")
        self.mixer = mixer(config, lambda name: take(f"{prefix}.{name}"))
        self.n1, self.n2 = (Norm(1 + take(f"{n}_layernorm.weight")) for n in ("input", "post_attention"))
        self.w1, self.w3, self.w2 = (Dense(take(f"mlp.{n}_proj.weight")) for n in ("gate", "up", "down"))

    def forward(self, x):
        x = x + self.mixer(self.n1(x))
        h = self.n2(x)
        return x + self.w2(F.silu(self.w1(h)) * self.w3(h))


class Port(nn.Module):
    def __init__(self, config, weights):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(weights["model.embed_tokens.weight"])
        self.blocks = nn.Sequential()
        for number, kind in enumerate(config.layer_types):
            self.blocks.append(
                Block(config, kind, lambda name, n=number: weights[f"model.layers.{n}.{name}"])
            )
        self.last, self.head = Norm(1 + weights["model.norm.weight"]), Dense(weights["lm_head.weight"])

    def forward(self, ids):
        return self.head(self.last(self.blocks(self.table(ids))))


def load(settings):
    folder = Path(settings["model"])
    config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
    port = Port(config, load_file(folder / "model.safetensors"))
    return port.to(getattr(torch, settings.get("dtype", "float32")))
