"""SGLang on a CPU, with SmolLM2."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.accuracy.context import Context
from benchmarks.accuracy.suites.vllm import smollm2_trials
from benchmarks.accuracy.trial import Trial
from tests.environments import environment, interpreter


def trials(context: Context) -> Iterator[Trial]:
    python = str(interpreter(environment("sglang")))
    b = {"engine": "sglang", "python": python, "attention_backend": "torch_native", "context_length": 256}
    yield from smollm2_trials(context, b)
