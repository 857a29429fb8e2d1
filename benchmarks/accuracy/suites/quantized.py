"""Quantised checkpoints on torch: a healthy one of each format, and the mistakes that quantisers make."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.accuracy.context import TEXTS, Context, case, trusted
from benchmarks.accuracy.trial import Place, Result, Trial, Truth, fault_at
from bisect_cli.case.types import Prompt
from bisect_cli.report.model import Report
from tests import ggufs
from tests import quantized_checkpoints as checkpoints
from tests.checkpoints import make_checkpoint
from tests.quantized_mistakes import MISTAKES, NotInThisFormat, plant

# A coarse format may cost a model more KL than the limit, which is a verdict with no culprit.
HEALTHY = Truth(may_round_apart=True)
ON_A_MIXTURE = ("NF4", "LLM.int8", "block FP8", "W4A16", "FP8_DYNAMIC")
ON_THE_REFERENCE = ("NF4", "LLM.int8", "W8A8", "FP8", "W4A16 folded")
ON_A_REAL_MODEL = ("NF4", "LLM.int8", "FP8", "NVFP4", "llm-compressor GPTQ", "llm-compressor SmoothQuant")
MODULES = {
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.o_proj": "attn_out",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj": "mlp_out",
}
EXPERTS = {"block_sparse_moe.experts.1.w1": "gate", "block_sparse_moe.experts.2.w2": "mlp_out"}


def trials(context: Context) -> Iterator[Trial]:
    folder, sizes = context.folder / f"quantized-{context.seed}", checkpoints.WIDE | {"num_hidden_layers": 3}
    tokens = [context.tokens(12)]
    llama = ggufs.with_tokenizer(folder / "llama", context.seed, **sizes)
    elsewhere = [format for format in checkpoints.FORMATS if checkpoints.needs_environment(format)]
    for format in sorted(checkpoints.FORMATS.keys() - {"MXFP4", *elsewhere}):
        yield from _trials(context, "llama", llama, format, tokens, MODULES)
    mixtral = make_checkpoint(folder / "mixtral", "mixtral", context.seed, **sizes)
    for format in ON_A_MIXTURE:
        # transformers gives bitsandbytes only a mixture's attention.
        modules = {"self_attn.v_proj": "v"} if format in ("NF4", "LLM.int8") else EXPERTS
        yield from _trials(context, "mixtral", mixtral, format, tokens, modules)
    # Llama's weights, under a type that the built-in decoder lacks.
    granite = make_checkpoint(folder / "granite", "llama", context.seed, **sizes, model_type="granite")
    for format in ON_THE_REFERENCE:
        yield from _trials(context, "granite", granite, format, tokens, {"self_attn.o_proj": "attn_out"})
    experts = {"mlp.experts.down_proj": "mlp.experts.down_proj"}
    yield from _trials(context, "gpt_oss", Path(context.architecture("gpt_oss")), "MXFP4", tokens, experts)
    for format in context.random("quantized").sample(
        elsewhere, min(context.count(len(elsewhere)), len(elsewhere))
    ):
        yield from _trials(context, "llama", llama, format, tokens, MODULES)
    if model := context.hub_models().get("SmolLM2"):
        for format in ON_A_REAL_MODEL:
            yield from _trials(
                context, "SmolLM2", Path(model), format, [Prompt(text=TEXTS["prose"])], MODULES
            )


def _trials(
    context: Context, name: str, source: Path, format: str, prompts: list[Prompt], modules: dict[str, str]
) -> Iterator[Trial]:
    folder = context.folder / f"quantized-{context.seed}" / f"{name}, {format}"
    healthy = checkpoints.quantize_anywhere(source, folder / "healthy", format)

    def against(model: Any) -> Any:
        return case(trusted(str(source)), checkpoints.side(model, format), prompts, 3)

    yield Trial(f"{name}, {format}", format, against(healthy), HEALTHY, format, baselines=False)
    random, made = context.random("quantized", name, format), 0
    # A trial in a worker of its own, or on a real model, costs as much as all of another format's.
    is_slow = name == "SmolLM2" or checkpoints.needs_environment(format)
    for kind in random.sample(list(MISTAKES), len(MISTAKES)):
        layer, module = random.randrange(2), random.choice(list(modules))
        if made == context.count(2 if is_slow else len(MISTAKES)):
            break
        try:
            model = plant(healthy, folder / kind, kind, layer, module, random)
        except NotInThisFormat:
            continue
        made += 1
        truth = fault_at(Place(("weights",), layer, (modules[module],), causes=("weights",)))
        scorer = partial(_with_cause_read, MISTAKES[kind].words)
        title = f"{name}, {format}, layer {layer} {module}"
        yield Trial(title, kind, against(model), truth, format, baselines=False, scorer=scorer)


def _with_cause_read(words: tuple[str, ...], result: Result, report: Report) -> Result:
    """Every wrong weight has the cause `weights`. What counts is the mistake that its sentence names."""
    said = " ".join(cause.evidence for cause in report.causes)
    if not said or "no known mistake" in said:
        return replace(result, cause="none")
    return replace(result, cause="right" if any(word in said for word in words) else "wrong", said=said)
