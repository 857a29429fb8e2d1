"""What quantising the layers' linears costs: KL(A || B) in nats over 16 steps, for choosing `--max-kl`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.accuracy import tables
from benchmarks.accuracy.context import TEXTS, Context, case, trusted
from benchmarks.accuracy.trial import Result, Trial
from bisect_cli.case.types import DEFAULT_STEPS, Prompt
from bisect_cli.judge.outputs import DEFAULT_MAX_KL

ROW = 1 << 20
SCHEMES = {
    "int8, groups of 32": ("ordinary", 8, 32),
    "int4, groups of 32": ("ordinary", 4, 32),
    "int4, groups of 128": ("ordinary", 4, 128),
    "int4, one scale a row": ("coarse", 4, ROW),
    "int4, one scale a matrix": ("ruined", 4, None),
    "int2, groups of 32": ("ruined", 2, 32),
}
PROMPTS = [*TEXTS.values(), "The capital of France is", "Question: Why is the sky blue?\nAnswer:"]


def trials(context: Context) -> Iterator[Trial]:
    prompts = [Prompt(text=text, batch="all") for text in PROMPTS]
    for name, model in context.hub_models().items():
        for scheme, (kind, bits, group) in SCHEMES.items():
            b = trusted(model) | {"patch": context.patch("round_linears", bits=bits, group=group)}
            both = case(trusted(model), b, prompts, DEFAULT_STEPS)
            yield Trial(f"{name}, {scheme}", kind, both, format=f"int{bits}", judged=False)


def table(results: Sequence[Result]) -> str:
    rows = [
        [r.name, r.kind, *(f"{pick(r.kl):.2g}" for pick in (min, median, max))]
        + [f"{sum(kl > DEFAULT_MAX_KL for kl in r.kl)} of {len(r.kl)}"]
        for r in results
    ]
    return tables.table(
        ["weights", "kind", "least", "median", "most", f"prompts over {DEFAULT_MAX_KL:g}"], rows
    )
