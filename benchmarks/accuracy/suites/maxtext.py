"""Unedited MaxText: its real faults, and configurations that are healthy. Each compiles for up to a minute."""

from __future__ import annotations

import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.accuracy.context import TEXTS, Context, case, trusted
from benchmarks.accuracy.trial import HEALTHY, Place, Trial, Truth, fault_at
from bisect_cli.case.types import Prompt
from tests.checkpoints import make_checkpoint
from tests.environments import environment, interpreter

RECIPES = {"0.2.2": "maxtext-linen", "0.2.5": "maxtext", "0.2.7": "maxtext-newest"}
EXAMPLE = Path(__file__).parents[3] / "examples" / "make_small_gemma3.py"
REPORTED = {"scan_layers": False, "attention": "dot_product"}
REPORTED |= {"ici_tensor_parallelism": 4, "per_device_batch_size": 4}
FLOAT32 = {"dtype": "float32"}


def lengths(prefill: int, target: int) -> dict[str, Any]:
    return {"max_prefill_predict_length": prefill, "max_target_length": target}


def wrong_mask(first: int) -> Truth:
    return fault_at(Place(("decode",), 0, ("attn",), (first,), ("mask",)))


def tiny_gemma(context: Context, layers: int, window: int) -> Path:
    config = {"sliding_window_pattern": 6, "query_pre_attn_scalar": 16}
    config |= {"num_hidden_layers": layers, "sliding_window": window}
    return make_checkpoint(context.folder / f"gemma-{layers}-{window}", "gemma3", context.seed, **config)


def trials(context: Context) -> Iterator[Trial]:
    small = context.folder / "small-gemma3"
    runpy.run_path(str(EXAMPLE))["main"](small)
    gemma = tiny_gemma(context, layers=13, window=16)
    qwen = make_checkpoint(context.folder / "qwen-full", "qwen3", context.seed, use_sliding_window=False)
    llama, prompt = context.tiny("llama"), [context.tokens(6)]
    short, long, tiny = lengths(1024, 2048), lengths(4096, 8192), lengths(16, 32)
    quantised = tiny | {"quantize_kvcache": True}

    def trial(
        name: str,
        release: str,
        model: Path | str,
        own: dict[str, Any],
        truth: Truth = HEALTHY,
        prompts: list[Prompt] = prompt,
        steps: int = 8,
    ) -> Trial:
        python = str(interpreter(environment(RECIPES[release])))
        b = {"engine": "maxtext", "model": str(model), "python": python, "hardware": "cpu", **own}
        kind = "MaxText's faults" if truth.faults else "healthy MaxText"
        both = case(trusted(str(model)), b, prompts, steps)
        return Trial(f"{release}, {name}", kind, both, truth, own.get("dtype", "bfloat16"), baselines=False)

    yield trial("the long cache", "0.2.2", small, REPORTED | long, wrong_mask(6))
    yield trial("scanned Gemma", "0.2.2", gemma, tiny | FLOAT32)
    yield trial("the long cache, fixed", "0.2.7", small, REPORTED | long)
    yield trial("Llama with a long cache", "0.2.5", llama, long | {"scan_layers": False})
    yield trial("Qwen 3, sharded", "0.2.5", qwen, tiny | FLOAT32 | {"ici_tensor_parallelism": 2})
    yield trial("past the window", "0.2.5", small, short | FLOAT32, wrong_mask(1024), [context.tokens(1020)])
    series = [Prompt(token_ids=context.tokens(n).token_ids, series="one") for n in (5, 3)]
    narrow = tiny_gemma(context, layers=6, window=8)  # a window as wide as the ring hides the fault
    yield trial("a wrapped ring", "0.2.7", narrow, lengths(32, 48) | FLOAT32, wrong_mask(8), series, 12)
    yield trial("an int8 cache", "0.2.7", gemma, quantised)
    yield trial(
        "an int4 cache", "0.2.5", llama, quantised | {"kv_quant_dtype": "int4", "kv_quant_axis": "dkv"}
    )
    if context.hub:
        text = [Prompt(text=TEXTS["prose"])]
        yield trial(
            "SmolLM2", "0.2.5", context.hub_models()["SmolLM2"], lengths(32, 64) | FLOAT32, prompts=text
        )
