"""LiteRT, unedited: healthy files on the CPU and the GPU accelerator, a real overflow, and converters' mistakes."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.accuracy.context import Context, case
from benchmarks.accuracy.trial import Place, Trial, fault_at
from bisect_cli.case.types import Prompt
from tests.tflites import GEMMA, INT4, INT8, LLAMA, LOUD, MISTAKES, mistaken, on_gpu, side, source

_CAUSES = {"weights": ("weights", "quantization"), "prefill": ("config", "rope", "norm")}
STEPS = 4


def trials(context: Context) -> Iterator[Trial]:
    prompts, gpu = [context.tokens(6), context.tokens(37)], on_gpu()
    inlined = gpu | {"inline_composites": True}
    for name, file, settings, format in (
        ("Gemma", GEMMA, {}, "float32"),
        ("Llama", LLAMA, {}, "float32"),
        ("Llama, int8", INT8, {}, "int8"),
        ("Llama, int4", INT4, {}, "int4"),
        ("Llama, forced float16", LLAMA, {"precision": "float16"}, "float16"),
        ("Gemma, GPU", GEMMA, gpu, "float16"),
        ("Llama, int8, GPU", INT8, inlined, "int8"),
    ):
        both = case(source(file), side(file, **settings), prompts, STEPS)
        yield Trial(name, "healthy LiteRT", both, format=format, baselines=False)

    position = context.random("litert").randrange(6)
    ids = list(context.tokens(6).token_ids or ())
    ids[position] = LOUD
    both = case(side(GEMMA), side(GEMMA, **gpu), [Prompt(token_ids=tuple(ids))], STEPS)
    truth = fault_at(Place(("prefill",), 1, ("attn_norm",), (position,), ("overflow",)))
    yield Trial(
        "a norm's square", "float16 overflow on LiteRT's GPU", both, truth, "float16", baselines=False
    )

    for name, (file, _, (stage, layer, tensor)) in MISTAKES.items():
        both = case(source(file), side(mistaken(name, context.folder)), prompts[:1], STEPS)
        truth = fault_at(Place((stage,), layer, (tensor,), causes=_CAUSES[stage]))
        format = {INT8: "int8", INT4: "int4"}.get(file, "float32")
        yield Trial(name, "LiteRT conversion mistakes", both, truth, format, baselines=False)
