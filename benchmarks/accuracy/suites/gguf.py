"""GGUF files on llama.cpp: healthy ones of each common type, and the mistakes that converters make."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.accuracy.context import TEXTS, Context, case, trusted
from benchmarks.accuracy.trial import Place, Trial, fault_at
from bisect_cli.case.types import Prompt
from tests import ggufs

TYPES = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
FAMILIES = ("llama", "qwen2", "qwen3", "gemma")
_CAUSES = {"weights": ("weights", "quantization"), "prefill": ("config", "rope", "norm")}


def trials(context: Context) -> Iterator[Trial]:
    folder = context.folder / f"gguf-{context.seed}"
    yield from _healthy(context, folder)
    yield from _mistakes(context, folder)
    yield from _tokens(context, folder)


def _healthy(context: Context, folder: Path) -> Iterator[Trial]:
    families = context.random("gguf").sample(FAMILIES, min(context.count(len(FAMILIES)), len(FAMILIES)))
    for family in families:
        source = ggufs.checkpoint(folder / f"wide-{family}", family, context.seed, **ggufs.WIDE)
        for type in TYPES:
            b = ggufs.side(ggufs.make_gguf(source, source / f"{type}.gguf", type))
            both = case(trusted(str(source)), b, [context.tokens(6), context.tokens(48)], 4)
            yield Trial(f"{family}, {type}", "healthy GGUF", both, format=type, baselines=False)
    if model := context.hub_models().get("SmolLM2"):
        b = ggufs.side(ggufs.make_gguf(model, folder / "SmolLM2.gguf", "Q4_K_M"))
        both = case(trusted(model), b, [Prompt(text=TEXTS["prose"])], 2)
        yield Trial("SmolLM2, Q4_K_M", "healthy GGUF", both, format="Q4_K_M", baselines=False)


def _mistakes(context: Context, folder: Path) -> Iterator[Trial]:
    for number, (name, mistake) in enumerate(ggufs.MISTAKES.items()):
        source = ggufs.checkpoint(folder / f"mistake-{number}", mistake.family, context.seed)
        # A mistake in quantised bytes is written as it is: llama-quantize takes only floats.
        type = "F16" if mistake.quantised else context.random("gguf", name).choice(TYPES[:3])
        b = ggufs.side(ggufs.make_gguf(source, source / "bad.gguf", type, mistake.change))
        place = Place((mistake.stage,), mistake.layer, (mistake.tensor,), causes=_CAUSES[mistake.stage])
        both = case(trusted(str(source)), b, [context.tokens(12)], 3)
        yield Trial(f"{name}, {type}", name, both, fault_at(place), type, baselines=False)


def _tokens(context: Context, folder: Path) -> Iterator[Trial]:
    source = ggufs.with_tokenizer(folder / "reader", context.seed)
    truth = fault_at(Place(("tokens",), None, ("tokens",), causes=("tokenizer",)))
    chat = Prompt(messages=({"role": "user", "content": "Hello"},))
    for name, change in ggufs.TOKEN_MISTAKES.items():
        b = ggufs.side(
            ggufs.make_gguf(source, source / f"{name}.gguf", "F16", change), keep_template_bos=True
        )
        both = case({"engine": "jax", "model": str(source)}, b, [chat], 2)
        yield Trial(name, name, both, truth, "F16", baselines=False)
