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

TOKENS = 512


def ratios(passes: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    """CPU time over the same round's plain pass, so that a busy moment hits both: the median after a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(rounds + 1):
        for name, run in passes.items():
            start = time.process_time()
            run()
            times[name].append(time.process_time() - start)
    plain = times.pop("plain")
    return {name: median(t / p for t, p in zip(own[1:], plain[1:])) for name, own in times.items()}


def main(name: str, model: str, rounds: str) -> dict[str, float]:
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
        passes |= _other_tools(model, requests[0].sequences[0])
    return ratios(passes, int(rounds))


def _other_tools(folder: str, ids: tuple[int, ...]) -> dict[str, Callable[[], None]]:
    import torch
    from torch.utils._debug_mode import DebugMode
    from transformers import AutoModelForCausalLM, model_addition_debugger_context

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def forward() -> None:
        model.forward(torch.tensor([ids]), logits_to_keep=1)

    def in_debugger() -> None:
        with tempfile.TemporaryDirectory() as out, model_addition_debugger_context(model, debug_path=out):
            forward()

    def in_debug_mode() -> None:
        """With a hash of each operator's result, which is what two runs would be compared by."""
        with DebugMode(record_output=False), DebugMode.log_tensor_hashes():
            forward()

    return {"transformers' debugger": in_debugger, "torch's DebugMode": in_debug_mode}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
