"""A Llama in plain numpy, with taps.

bisect-cli run examples/tiny-model -b engine=python -b entry=examples/numpy_llama.py:load
"""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file

from bisect_hooks import tap


def load(settings):
    return Llama(Path(settings["model"]))


class Llama:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        stored = load_file(folder / "model.safetensors")
        self.weights = {key.removeprefix("model."): value.astype(np.float32) for key, value in stored.items()}
        self.head_dim = self.config["hidden_size"] // self.config["num_attention_heads"]

    def prefill(self, tokens):
        empty = np.zeros((1, 0, self.config["num_key_value_heads"], self.head_dim), np.float32)
        return self.decode(tokens, 0, [(empty, empty)] * self.config["num_hidden_layers"])

    def decode(self, tokens, position, cache):
        positions, cache = position + np.arange(tokens.shape[1]), list(cache)
        x = tap("embed", self.weights["embed_tokens.weight"][tokens])
        for i in range(len(cache)):
            attended, cache[i] = self.attention(i, x, positions, *cache[i])
            x = x + attended
            x = tap("out", x + self.mlp(i, x), i)
        x = tap("final_norm", self.norm("norm", x))
        return self.linear("lm_head" if "lm_head.weight" in self.weights else "embed_tokens", x), cache

    def caches(self, cache):
        return cache

    def attention(self, i, x, positions, keys, values):
        x = tap("attn_norm", self.norm(f"layers.{i}.input_layernorm", x), i)
        q, k, v = (tap(name, self.linear(f"layers.{i}.self_attn.{name}_proj", x), i) for name in "qkv")
        q, k, v = (part.reshape(*x.shape[:2], -1, self.head_dim) for part in (q, k, v))
        q, k = tap("q_rope", self.rotate(q, positions), i), tap("k_rope", self.rotate(k, positions), i)
        keys, values = np.concatenate([keys, k], 1), np.concatenate([values, v], 1)
        k, v = (part.repeat(q.shape[2] // k.shape[2], axis=2) for part in (keys, values))
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / self.head_dim**0.5
        scores = np.where(positions[:, None] >= np.arange(k.shape[1]), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = tap("attn", np.einsum("bhqk,bkhd->bqhd", shares / shares.sum(-1, keepdims=True), v), i)
        x = self.linear(f"layers.{i}.self_attn.o_proj", mixed.reshape(x.shape))
        return tap("attn_out", x, i), (keys, values)

    def mlp(self, i, x):
        x = tap("mlp_norm", self.norm(f"layers.{i}.post_attention_layernorm", x), i)
        gate, up = (tap(name, self.linear(f"layers.{i}.mlp.{name}_proj", x), i) for name in ("gate", "up"))
        x = tap("act", gate / (1 + np.exp(-gate)) * up, i)
        return tap("mlp_out", self.linear(f"layers.{i}.mlp.down_proj", x), i)

    def rotate(self, x, positions):
        frequencies = self.config["rope_theta"] ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        angles = (positions[:, None, None] * frequencies).astype(np.float32)
        (first, second), cos, sin = np.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def norm(self, name, x):
        mean = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean + self.config["rms_norm_eps"]) * self.weights[f"{name}.weight"]

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T
