"""A watched forward pass over a plain one, in one warm process. Prints the ratios as JSON."""

from __future__ import annotations

import importlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from bisect_cli.recording.texts import natural_text
from bisect_cli.recording.watch import choose
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.types import UNWATCHED, Request, Watch

TOKENS, ROUNDS = 512, 15


def ratios(passes: dict[str, Callable[[], None]]) -> dict[str, float]:
    """CPU time over the same round's plain pass, so that a busy moment hits both: the median after a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(ROUNDS + 1):
        for name, run in passes.items():
            start = time.process_time()
            run()
            times[name].append(time.process_time() - start)
    return {name: median(t / p for t, p in zip(own[1:], times["plain"][1:])) for name, own in times.items()}


def main(name: str, model: str) -> dict[str, float]:
    engine = importlib.import_module(f"bisect_hooks.engines.{name}.engine").load(
        {"model": model, "dtype": "float32"}
    )
    requests = (Request(0, (engine.encode(natural_text(TOKENS))[:TOKENS],), 1),)

    def recorded(watch: Watch) -> None:
        with tempfile.TemporaryDirectory() as folder:
            record(engine, Job(requests, watch), Path(folder))

    default = choose(engine.describe(), requests, "auto")
    passes = {"plain": lambda: recorded(UNWATCHED), "watched": lambda: recorded(default)}
    if name == "torch":
        passes["debugger"] = _debugger(model, requests[0].sequences[0])
    return ratios(passes)


def _debugger(folder: str, ids: tuple[int, ...]) -> Callable[[], None]:
    import torch
    from transformers import AutoModelForCausalLM, model_addition_debugger_context

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def run() -> None:
        with (
            tempfile.TemporaryDirectory() as out,
            model_addition_debugger_context(model, debug_path=out),
            torch.no_grad(),
        ):
            model.forward(torch.tensor([ids]), logits_to_keep=1)

    return run


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
