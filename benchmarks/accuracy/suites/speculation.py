"""Prompt lookup and draft models on torch: healthy, and with one layer's cache rolled back wrongly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks.accuracy.context import Context, case, trusted
from benchmarks.accuracy.trial import HEALTHY, Place, Trial, fault_at
from bisect_cli.case.types import Prompt
from bisect_hooks.core.names import CACHES, STATES

STEPS = 8
TEXT = "one two three, one two four, one two five, one two"  # the lookup drafts what came first, and is wrong
MISTAKES = {"not rolled back": None, "one token left": 1, "one token too many": -1}


def miscrop(model: Any, layer: int, off_by: int | None) -> None:
    """The static cache gets room to spare, so that leftovers do not overrun it."""

    def spoil(module: Any, args: Any, output: Any) -> None:
        entry = output.cache.layers[layer]
        entry.crop = lambda count: type(entry).crop(entry, 0 if off_by is None else count and count + off_by)

    model.generation_config.max_cache_len = 128
    model.register_forward_hook(spoil)


def trials(context: Context) -> Iterator[Trial]:
    ids = context.tokens(12).token_ids or ()
    repeats = Prompt(token_ids=(*ids, *ids[:2]))
    models = {name: (context.tiny(name), repeats, 4) for name in ("llama", "qwen3_moe")}
    models |= {name: (context.architecture(name), repeats, 1) for name in ("deepseek_v3", "qwen3_5_text")}
    if context.hub:
        models["SmolLM2"] = context.hub_models()["SmolLM2"], Prompt(text=TEXT), 30
    for name, (model, prompt, layers) in models.items():
        random = context.random("speculation", name)
        for format in ("float32", "bfloat16"):
            for way, value in (("prompt_lookup", 3), ("draft", model)):
                b = {"engine": "torch", "model": model, "dtype": format, way: value}
                both = case(trusted(model), b, [prompt], STEPS)
                yield Trial(f"{name}, {format}", way, both, HEALTHY, format, baselines=False)
        for kind, off_by in MISTAKES.items():
            layer, format = random.randrange(layers), random.choice(("float32", "bfloat16"))
            patch = context.patch("miscrop", "suites.speculation", layer=layer, off_by=off_by)
            # With a dynamic cache, layers of unequal length crash transformers.
            b = {"engine": "torch", "model": model, "dtype": format, "prompt_lookup": 3, "cache": "static"}
            truth = fault_at(
                Place(("prefill", "decode"), layer, (*CACHES, *STATES), causes=("cache", "state"))
            )
            both = case(trusted(model), b | {"patch": patch}, [prompt], STEPS)
            yield Trial(f"{name}, {format}, layer {layer}", kind, both, truth, format, baselines=False)
