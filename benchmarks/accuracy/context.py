"""What a suite is given: the seed, the size, models and prompts."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.accuracy.architectures import make_architecture
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.workers.models import resolve
from tests.checkpoints import make_checkpoint

HUB_MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
TEXTS = {
    "prose": "The ferry left the harbour at dawn, and by noon the islands had",
    "code": "def mean(xs):\n    total = sum(xs)\n    return total /",
    "non-Latin": "今日は雨です。Завтра будет",
    "repetitive": "no no no no no no no no no no no no no no",
}
FORMATS = ("float32", "bfloat16", "float16", "int8", "int4")


@dataclass(frozen=True)
class Context:
    folder: Path  # scratch, removed after the run
    seed: int = 0
    size: float = 1.0  # scales the number of trials
    hub: bool = True  # whether to use SmolLM2 and GPT-2 beside the tiny models
    cases: Path | None = None
    lines: Path | None = None  # the right line of source for each of the cases
    device: str | None = None  # of B, in the suite of that name

    def random(self, *purpose: object) -> random.Random:
        """A stream of its own for each purpose, so that a new trial does not change the others."""
        return random.Random(repr((self.seed, *purpose)))

    def count(self, at_full_size: int) -> int:
        return max(round(at_full_size * self.size), 1)

    def tiny(self, family: str) -> str:
        folder = self.folder / f"{family}-{self.seed}"
        return str(folder if folder.exists() else make_checkpoint(folder, family, self.seed))

    def architecture(self, model_type: str) -> str:
        """A tiny model of any `model_type`. Raises CannotBuild."""
        folder = self.folder / f"{model_type}-by-rule-{self.seed}"
        return str(folder if folder.exists() else make_architecture(folder, model_type, self.seed))

    def hub_models(self) -> dict[str, str]:
        return {name: str(resolve(model)) for name, model in HUB_MODELS.items() if self.hub}

    def tokens(self, length: int) -> Prompt:
        """For tiny models. No token comes twice in a short prompt, so that no two cache entries are equal."""
        random_, vocabulary = self.random("tokens", length), range(3, 127)
        short = length <= len(vocabulary)
        ids = random_.sample(vocabulary, length) if short else random_.choices(vocabulary, k=length)
        return Prompt(token_ids=tuple(ids))

    def patch(self, function: str, file: str = "patches", /, **arguments: object) -> str:
        """The value of a `patch` setting that calls a function of `patches.py`, or of another file here."""
        folder = self.folder / "patches"
        folder.mkdir(exist_ok=True)
        script = folder / f"patch{len(list(folder.iterdir()))}.py"
        call = f"def patch(model):\n    return {function}(model, **{arguments!r})\n"
        script.write_text(f"from benchmarks.accuracy.{file} import {function}\n\n\n{call}", encoding="utf-8")
        return f"{script}:patch"


def trusted(model: str) -> dict[str, Any]:
    return {"engine": "torch", "model": model, "dtype": "float32", "attention": "eager"}


def in_format(model: str, engine: str, format: str) -> dict[str, Any]:
    """Only jax quantises. int8 runs with bfloat16 activations, and int4 with float32 ones."""
    if format.startswith("int"):
        dtype = "bfloat16" if format == "int8" else "float32"
        return {"engine": "jax", "model": model, "dtype": dtype, "quantize": format}
    return {"engine": engine, "model": model, "dtype": format}


def case(a: Mapping[str, Any], b: Mapping[str, Any], prompts: Sequence[Prompt], steps: int) -> Case:
    return Case(Side("a", a), Side("b", b), tuple(prompts), Options(steps=steps))
