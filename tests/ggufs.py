"""Tiny GGUFs, healthy and with the mistakes that converters make. For the tests and the accuracy benchmark."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from examples.llamacpp.make_gguf import convert, permute, quantize, write
from tests.checkpoints import make_checkpoint
from tests.environments import environment

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)
# llama.cpp has no key for Gemma's attention scale or for Mistral's and Qwen's windows; Gemma 3's pattern is 6.
_AS_LLAMA_CPP_HAS_IT = {
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    **dict.fromkeys(("qwen2", "qwen3"), {"use_sliding_window": False}),
    **dict.fromkeys(("phi3", "mixtral"), {"sliding_window": None}),
    "qwen3_moe": {"mlp_only_layers": []},
}
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
}  # K-quants come in blocks of 256


def prefix() -> Path:
    return environment("llamacpp") / "prefix"


def newest() -> Path:
    """The build inside the newest llama-cpp-python, with its sources."""
    return environment("llamacpp-newest")


def side(model, **settings):
    return {
        "engine": "llamacpp",
        "model": str(model),
        "library": str(prefix() / "lib"),
        "n_threads": 1,
        **settings,
    }


def checkpoint(folder, family="llama", seed=0, **overrides):
    return make_checkpoint(folder, family, seed, **_AS_LLAMA_CPP_HAS_IT.get(family, {}), **overrides)


def with_tokenizer(folder, seed=0, **overrides):
    """A Llama that reads bytes, splits digits one by one, and starts with <s> in a chat only."""
    checkpoint(folder, seed=seed, vocab_size=288, bos_token_id=259, eos_token_id=260, **overrides)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "23", "th"]
    merges = [tuple(piece) for piece in pieces[256:]]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    splitters = [
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splitters), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def make_gguf(source, path, type="F32", change=None):
    conversion = convert(source)
    if change:
        change(conversion)
    if type.startswith("F") or type == "BF16":
        return write(conversion, path, type)
    return quantize(conversion, path, type, _quantizer())


def quantize_file(source, path, type):
    subprocess.run([_quantizer(), source, path, type, "1"], check=True, capture_output=True)
    return path


def _quantizer():
    return prefix() / ("Library/bin" if os.name == "nt" else "bin") / "llama-quantize"


@dataclass(frozen=True)
class Mistake:
    change: object  # of a Conversion
    stage: str
    layer: int | None
    tensor: str
    family: str = "llama"
    quantised: bool = False  # it is made in a tensor's quantised bytes


def _tensor(name, function):
    return lambda c: c.tensors.update({f"{name}.weight": function(c.tensors[f"{name}.weight"])})


def _blocks(name, type, function):
    """Quantise one tensor, and change its bytes [row, block, byte]."""

    def spoil(values):
        kind = gguf.GGMLQuantizationType[type]
        blocks = gguf.quantize(values, kind).reshape(len(values), -1, gguf.GGML_QUANT_SIZES[kind][1])
        function(blocks)
        return blocks.reshape(len(values), -1), type

    return _tensor(name, spoil)


def _swap_nibbles(blocks):
    blocks[..., 2:] = blocks[..., 2:] << 4 | blocks[..., 2:] >> 4


def _double_scales(blocks):
    blocks[..., :2] = (blocks[..., :2].copy().view(np.float16) * np.float16(2)).view(np.uint8)


def _drop_zero_points(blocks):
    blocks[..., 2:4] = 0


def _swap_gate_and_up(conversion):
    gate, up = (f"blk.2.ffn_{name}.weight" for name in ("gate", "up"))
    conversion.tensors[gate], conversion.tensors[up] = conversion.tensors[up], conversion.tensors[gate]


def _unpermute(weight, heads):
    return weight.reshape(heads, -1, 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _key(key, value):
    return lambda conversion: conversion.metadata.update({key: value})


MISTAKES = {
    "transposed": Mistake(_tensor("blk.1.attn_output", np.transpose), "weights", 1, "attn_out"),
    "Q not permuted": Mistake(_tensor("blk.1.attn_q", lambda w: _unpermute(w, 4)), "weights", 1, "q"),
    "Q permuted with K's heads": Mistake(
        _tensor("blk.2.attn_q", lambda w: permute(_unpermute(w, 4), 2)), "weights", 2, "q"
    ),
    "K permuted with Q's heads": Mistake(
        _tensor("blk.0.attn_k", lambda w: permute(_unpermute(w, 2), 4)), "weights", 0, "k"
    ),
    "nibbles swapped": Mistake(
        _blocks("blk.1.ffn_up", "Q4_0", _swap_nibbles), "weights", 1, "up", quantised=True
    ),
    "scale doubled": Mistake(
        _blocks("blk.2.attn_v", "Q8_0", _double_scales), "weights", 2, "v", quantised=True
    ),
    "zero point dropped": Mistake(
        _blocks("blk.3.ffn_down", "Q4_1", _drop_zero_points), "weights", 3, "mlp_out", quantised=True
    ),
    "1 added twice": Mistake(_tensor("blk.1.ffn_norm", lambda w: w + 1), "weights", 1, "mlp_norm", "gemma"),
    "1 not added": Mistake(_tensor("blk.1.attn_norm", lambda w: w - 1), "weights", 1, "attn_norm", "gemma"),
    "tensors swapped": Mistake(_swap_gate_and_up, "weights", 2, "gate"),
    "output missing": Mistake(lambda c: c.tensors.pop("output.weight"), "weights", None, "logits"),
    "RoPE base": Mistake(_key("llama.rope.freq_base", 5e5), "prefill", 0, "q_rope"),
    "epsilon": Mistake(_key("llama.attention.layer_norm_rms_epsilon", 1e-4), "prefill", 0, "attn_norm"),
}
TOKEN_MISTAKES = {
    "pre-tokeniser": _key("tokenizer.ggml.pre", "gpt-2"),
    "start token": _key("tokenizer.ggml.add_bos_token", True),
}
