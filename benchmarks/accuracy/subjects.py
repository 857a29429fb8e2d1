"""A model with its prompt, and the trial that injects faults into it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.context import TEXTS, Context, case, in_format, trusted
from benchmarks.accuracy.injection import Injected, Injection, truth
from benchmarks.accuracy.trial import Trial
from bisect_cli.case.types import Prompt
from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.text import load_tokenizer

PROMPT_LENGTH = 21  # past the tiny models' window, and no multiple of a tile


@dataclass(frozen=True)
class Subject:
    name: str
    model: str
    prompt: Prompt
    steps: int

    @functools.cached_property
    def spec(self) -> Spec:
        return Checkpoint(Path(self.model)).spec

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids or ()) + self.steps - 1

    def trial(self, kind: str, injections: Sequence[Injection], format: str, engine: str = "torch") -> Trial:
        b = in_format(self.model, engine, format)
        if b["engine"] == "torch" and self.spec.attn_softcap:  # transformers' sdpa leaves the cap out
            b |= {"attention": "eager", "cache": "default"}
        what = "; ".join(f"{i.layer}.{i.tensors[0]} {dict(i.change)} from {i.rows.start}" for i in injections)
        return Trial(
            f"{self.name} on {b['engine']} in {format}, {what}",
            kind,
            case(trusted(self.model), b, [self.prompt], self.steps),
            functools.partial(truth, injections),
            format,
            injections[0].size,
            functools.partial(Injected, injections),
        )


def tiny(context: Context, family: str) -> Subject:
    return Subject(family, context.tiny(family), context.tokens(PROMPT_LENGTH), 4)


def from_the_hub(context: Context) -> list[Subject]:
    subjects = []
    for name, model in context.hub_models().items():
        tokenizer = load_tokenizer(Path(model))
        assert tokenizer is not None
        subjects.append(Subject(name, model, Prompt(token_ids=tuple(tokenizer.encode(TEXTS["prose"]))), 2))
    return subjects
