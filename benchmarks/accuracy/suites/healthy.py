"""Pairs that differ only by honest rounding, on one-token, long, repetitive, code and non-Latin prompts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from benchmarks.accuracy.context import TEXTS, Context, case, in_format, trusted
from benchmarks.accuracy.trial import Trial
from bisect_cli.case.types import Prompt
from bisect_hooks.core.settings import DTYPES
from tests.checkpoints import FAMILIES

TORCH = {
    "dtype": [{"attention": "eager"}],
    "attention kernel": [{"attention": "sdpa"}],
    "cache class": [{"cache": "static"}, {"cache": "none"}],
    "autocast": [{"dtype": "float32", "autocast": "bfloat16"}],
}
TORCH_PAIRS = 36  # of each kind
JAX = [
    *(("engine pair", {"dtype": dtype}) for dtype in DTYPES),
    ("attention kernel", {"dtype": "bfloat16", "attention": "eager"}),
    ("attention kernel", {"dtype": "float16", "attention": "sdpa"}),
    ("dtype", {"dtype": "bfloat16", "norm_dtype": "bfloat16"}),
    ("dtype", {"dtype": "float16", "norm_dtype": "float16"}),
    ("cache class", {"cache_dtype": "int8"}),
    ("cache class", {"cache_dtype": "bfloat16", "prefill_chunk": 8}),
    ("quantisation", {"dtype": "bfloat16", "quantize": "int8"}),
    ("quantisation", {"dtype": "float16", "quantize": "int4"}),
    ("sharding", {"dtype": "bfloat16", "tensor_parallel": 2}),
]
BUCKET = 32  # jax compiles once for prompts that are padded to one length


def trials(context: Context) -> Iterator[Trial]:
    prompts = _tiny_prompts(context)
    for kind, variants in TORCH.items():
        random = context.random("healthy", kind)
        pairs = [
            (family, prompt, variant | {"dtype": dtype})
            for family, prompt, variant in itertools.product(FAMILIES, prompts, variants)
            for dtype in ([variant["dtype"]] if "dtype" in variant else DTYPES)
            if family != "gemma2" or kind != "attention kernel"
        ]
        for family, prompt, variant in random.sample(pairs, min(context.count(TORCH_PAIRS), len(pairs))):
            b = {"engine": "torch", "cache": "default", **variant}
            if family == "gemma2":  # transformers' sdpa leaves the soft cap out, which is a real fault
                b["attention"] = "eager"
            yield _pair(kind, f"{family}, {prompt}", context.tiny(family), b, prompts[prompt], 5)

    random = context.random("healthy", "jax")
    for kind, settings in random.sample(JAX, min(context.count(len(JAX)), len(JAX))):
        family = random.choice([f for f in FAMILIES if f != "gemma2" or settings.get("attention") != "sdpa"])
        for name, prompt in prompts.items():
            if name != "long" or kind == "engine pair":
                b = {"engine": "jax", **settings, **({} if name == "long" else {"prefill_length": BUCKET})}
                yield _pair(kind, f"{family}, {name}", context.tiny(family), b, prompt, 5)

    texts = {name: [Prompt(text=text)] for name, text in TEXTS.items()}
    texts |= {"one token": [Prompt(token_ids=(464,))]}
    for name, model in context.hub_models().items():
        random = context.random("healthy", name)
        sides = [in_format(model, "torch", format) for format in ("bfloat16", "float16", "int4")]
        sides += [in_format(model, "torch", "bfloat16") | {"attention": "eager"}]
        for b, prompt in zip(sides[: context.count(len(sides))], random.sample(list(texts), len(sides))):
            yield _pair(name, prompt, model, b, texts[prompt], 2)


def _tiny_prompts(context: Context) -> dict[str, list[Prompt]]:
    """A tiny model has no tokenizer, and reads a text's bytes."""
    ids = {name: tuple(byte % 125 + 3 for byte in text.encode()[:BUCKET]) for name, text in TEXTS.items()}
    prompts = {name: [Prompt(token_ids=tokens)] for name, tokens in ids.items()}
    return prompts | {"one token": [context.tokens(1)], "long": [context.tokens(300)]}


def _pair(kind: str, name: str, model: str, b: dict[str, Any], prompts: list[Prompt], steps: int) -> Trial:
    words = " ".join(f"{key}={value}" for key, value in b.items() if key != "model")
    both = case(trusted(model), b | {"model": model}, prompts, steps)
    return Trial(f"{name}, {words}", kind, both, format=b.get("quantize", b.get("dtype", "float32")))
