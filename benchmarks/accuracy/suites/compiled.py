"""torch.compile: each backend that runs on a CPU, healthy; and one operator miscompiled, in each way of compiling."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.accuracy.context import TEXTS, Context, case
from benchmarks.accuracy.miscompile import WAYS
from benchmarks.accuracy.trial import Place, Trial, Truth, fault_at
from bisect_cli.case.types import Prompt
from tests.checkpoints import FAMILIES

BACKENDS = ("eager", "aot_eager", "inductor")  # cudagraphs needs a GPU; tvm and openxla need other packages
OTHER_TYPES = ("gpt_neox", "mamba", "lfm2")  # outside the built-in decoder
NO_FINDING = Truth(may_round_apart=True)
# A module within the layer, and an operator of its own code.
OPERATORS = (
    ("input_layernorm", "rsqrt"),
    ("self_attn.k_proj", "linear"),
    ("self_attn", "scaled_dot_product_attention"),
    ("self_attn.o_proj", "linear"),
    ("mlp.down_proj", "linear"),
    ("", "add"),
)


def trials(context: Context) -> Iterator[Trial]:
    yield from healthy(context)
    yield from faulty(context)


def healthy(context: Context) -> Iterator[Trial]:
    random = context.random("compiled")
    names = [*FAMILIES, *OTHER_TYPES]
    for backend in BACKENDS:
        for name in random.sample(names, min(context.count(len(names)), len(names))):
            model = context.tiny(name) if name in FAMILIES else context.architecture(name)
            # Only inductor fuses, which shows in a half format.
            format = "bfloat16" if backend == "inductor" else random.choice(("float32", "bfloat16"))
            a = {"engine": "torch", "model": model, "dtype": format}
            both = case(a, {**a, "compile": backend}, [context.tokens(12)], 2)
            yield Trial(name, f"healthy, {backend}", both, NO_FINDING, format, baselines=False)
    if model := context.hub_models().get("SmolLM2", ""):
        a = {"engine": "torch", "model": model, "dtype": "bfloat16"}
        both = case(a, {**a, "compile": True}, [Prompt(text=TEXTS["prose"])], 2)
        yield Trial("SmolLM2", "healthy, inductor", both, NO_FINDING, "bfloat16", baselines=False)


def faulty(context: Context) -> Iterator[Trial]:
    random = context.random("miscompiled")
    for _ in range(context.count(24)):
        family, layer = random.choice(("llama", "qwen3", "mistral", "gemma")), random.randrange(2)
        (name, operator), format = random.choice(OPERATORS), random.choice(("float32", "bfloat16"))
        # Layers that share a graph cannot be miscompiled one at a time.
        way, factor = random.choice(WAYS[:3]), 1.01 if format == "float32" else 1.2
        module = f"model.layers.{layer}.{name}".rstrip(".")
        patch = context.patch(
            "miscompiled", "miscompile", module=module, operator=operator, factor=factor, way=way
        )
        a = {"engine": "torch", "model": context.tiny(family), "dtype": format}
        both = case(a, {**a, "patch": patch}, [context.tokens(12)], 2)
        truth = fault_at(Place(("prefill",), layer, None, causes=("compile",), modules=(module,)))
        yield Trial(
            f"{family}, {operator} in {module}, {way}", "miscompiled", both, truth, format, baselines=False
        )
