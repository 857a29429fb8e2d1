"""Long prompts, which are scanned: faults that touch a single position of 4,096, and the injected kinds at 2,112."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.accuracy import faults, ladders, tables
from benchmarks.accuracy.context import FORMATS, Context
from benchmarks.accuracy.injection import Injection
from benchmarks.accuracy.subjects import Subject
from benchmarks.accuracy.trial import Result, Trial
from bisect_cli.case.types import Prompt
from bisect_cli.recording.texts import natural_text
from bisect_cli.recording.watch import MOST_ROWS, default_rows
from bisect_hooks.core.types import Description
from bisect_hooks.text import load_tokenizer
from tests.checkpoints import FAMILIES

DEEP = 4096
SCANNED = MOST_ROWS + 64  # a tiny model is recorded whole up to MOST_ROWS
FLOATS = FORMATS[:3]
# Where each ladder starts. A scan needs a larger fault than a replay does.
LARGEST = {
    "scan": {"float32": 2e-3, "float16": 2e-1, "bfloat16": 2.0},
    "--rows all": {"float32": 1e-4, "float16": 5e-3, "bfloat16": 5e-2},
}


def trials(context: Context) -> Iterator[Trial]:
    yield from _from_a_position_on(context)
    tiny = Subject("llama", context.tiny("llama"), context.tokens(DEEP), 2)
    random = context.random("long", "one position")
    for index in range(context.count(9)):
        tensor = random.choice(["q", "k", "v", "attn_out", "up", "mlp_out"])
        yield _at_one_position(
            context, tiny, "one position, noise of 100%", tensor, 1.0, FLOATS[index % 3], index
        )
    for how, largest in LARGEST.items():
        for format in FLOATS:
            for size in ladders.sizes(largest[format], 6 if how == "scan" else 4):
                trial = _at_one_position(context, tiny, how, "mlp_out", size, format)
                options = replace(trial.case.options, rows="auto" if how == "scan" else "all")
                yield ladders.rung(replace(trial, case=replace(trial.case, options=options)))
    if model := context.hub_models().get("SmolLM2"):
        tokenizer = load_tokenizer(Path(model))
        assert tokenizer is not None
        prompt = Prompt(token_ids=tuple(tokenizer.encode(natural_text(DEEP))[:DEEP]))
        real = Subject("SmolLM2", model, prompt, 1)
        yield _at_one_position(
            context, real, "one position of SmolLM2, noise of 1%", "mlp_out", 0.01, "float32"
        )


def _from_a_position_on(context: Context) -> Iterator[Trial]:
    families = [family for family in FAMILIES if family != "gpt2"]  # it has learned too few positions
    models = [Subject(family, context.tiny(family), context.tokens(SCANNED), 2) for family in families]
    random = context.random("long", "kinds")
    kinds = [kind for kind in faults.KINDS if kind != "one row"]
    for index, kind in enumerate(random.sample(kinds, min(context.count(len(kinds)), len(kinds)))):
        drawn = ((s, faults.draw(kind, random, s.spec, s.length)) for s in random.sample(models, len(models)))
        subject, injection = next((subject, injection) for subject, injection in drawn if injection)
        trial = subject.trial("each kind, from a position on", [injection], FLOATS[index % 3])
        yield replace(trial, baselines=False)


def _at_one_position(
    context: Context, subject: Subject, kind: str, tensor: str, size: float, format: str, draw: int = -1
) -> Trial:
    """The position is one that a scan does not record in full unless its sketch points there."""
    random, anyway = (
        context.random("long", subject.name, draw),
        default_rows(Description("", subject.spec), [DEEP]),
    )
    position = random.choice([p for p in range(DEEP // 4, DEEP) if p not in (anyway or ())])
    layer = random.randrange(len(subject.spec.layers))
    injection = Injection(layer, (tensor,), {"noise": size}, (), range(position, position + 1), size)
    return replace(subject.trial(kind, [injection], format), baselines=False)


def table(results: Sequence[Result]) -> str:
    rungs = [result for result in results if result.kind in LARGEST]
    scores = tables.scores([result for result in results if result.kind not in LARGEST])
    return (
        f"{scores}\n\nThe smallest noise placed in one row of a tiny Llama's `mlp_out`:\n\n"
        + ladders.table(rungs)
    )
