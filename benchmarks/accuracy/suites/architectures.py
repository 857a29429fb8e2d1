"""Every causal `model_type` of the installed transformers, healthy, in three formats; and three trained models."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

from benchmarks.accuracy.architectures import CannotBuild, model_types
from benchmarks.accuracy.context import TEXTS, Context, case, trusted
from benchmarks.accuracy.tables import grouped, scores
from benchmarks.accuracy.trial import Result, Trial, Truth
from bisect_cli.case.types import Prompt
from bisect_cli.workers.models import resolve

FORMATS = ("float32", "bfloat16", "float16")
# Rounding alone may move a trained model's output past --max-kl. That is no alarm as long as no operation is blamed.
NO_FINDING = Truth(may_round_apart=True)


def trials(context: Context) -> Iterator[Trial]:
    types = model_types()
    for model_type in sorted(
        context.random("types").sample(types, min(context.count(len(types)), len(types)))
    ):
        try:
            model = context.architecture(model_type)
        except CannotBuild as error:
            print(f"  not built: {model_type}: {error}", file=sys.stderr)
            continue
        for format in FORMATS:
            b = {"engine": "torch", "model": model, "dtype": format}
            both = case(trusted(model), b, [context.tokens(20)], 4)
            yield Trial(model_type, format, both, NO_FINDING, format, baselines=False)
    trained = context.hub_models() | (
        {"pythia-70m": str(resolve("EleutherAI/pythia-70m"))} if context.hub else {}
    )
    for name, model in trained.items():
        for format in FORMATS:
            b = {"engine": "torch", "model": model, "dtype": format}
            both = case(trusted(model), b, [Prompt(text=TEXTS["prose"])], 8)
            yield Trial(name, f"trained, {format}", both, NO_FINDING, format, baselines=False)


def table(results: Sequence[Result]) -> str:
    tiny = grouped([result for result in results if result.kind in FORMATS], lambda result: result.name)
    judged = [name for name, own in tiny.items() if all(result.verdict != "inconclusive" for result in own)]
    refereed = [name for name in judged if all(result.referee for result in tiny[name])]
    lines = [
        f"{len(tiny)} types were built, {len(judged)} got every verdict, and {len(refereed)} had a referee.",
        *(f"- {result.name}, {result.format}: {result.said}" for result in results if not result.right),
    ]
    return scores(results) + "\n\n" + "\n".join(lines)
