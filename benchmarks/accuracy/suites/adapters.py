"""PEFT adapters against their merges, which may be quantised: sound ones, and ones with a mistake in one module."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.accuracy.adapters import adapted_modules, make_adapter, make_merge, scaled
from benchmarks.accuracy.context import TEXTS, Context, case, in_format
from benchmarks.accuracy.trial import HEALTHY, Place, Result, Trial, fault_at
from bisect_cli.case.types import Prompt
from bisect_cli.report.model import Report

STEPS = 3
RANK = 8
SIZES = (0.01, 0.03, 0.1)  # of an update, against its weight
FORMATS = ("float32", "bfloat16", "int8", "int4")  # in which B runs a merge that was saved in bfloat16
# Each with its factor on the update, and words that the right cause has.
MISTAKES = {
    "a lost module": (0.0, "lacks the adapter's update"),
    "applied twice": (2.0, "applied twice"),
    "half the alpha": (0.5, "lora_alpha"),
    "the root of the rank": (RANK**0.5, "use_rslora"),
}
EXPERTS = {
    "target_modules": ["q_proj", "v_proj", "o_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}
METHODS: dict[str, dict[str, Any]] = {
    "DoRA": {"use_dora": True},
    "rsLoRA": {"use_rslora": True},
    "IA3": {"method": "IA3", "target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
    "LoHa": {"method": "LoHa", "target_modules": ["q_proj", "up_proj"]},
    "LoRA on the tables": {"target_modules": ["embed_tokens", "lm_head"]},
    "trainable tokens": {"trainable_token_indices": [5, 17]},
    "new tokens": {"new_tokens": 4, "modules_to_save": ["embed_tokens", "lm_head"]},
}


def trials(context: Context) -> Iterator[Trial]:
    prompt, folder = context.tokens(12), context.folder / "adapters"
    for name, config in METHODS.items():
        adapter = make_adapter(context.tiny("llama"), folder / name, seed=context.seed, **config)
        merge = make_merge(context.tiny("llama"), adapter, folder / f"{name}-merge")
        for format in FORMATS[:2]:
            both = case(_unmerged(adapter, format), in_format(merge, "torch", format), [prompt], STEPS)
            yield Trial(f"{name}, {format}", "other methods", both, HEALTHY, format, baselines=False)
    yield from _of_model(context, "llama", context.tiny("llama"), prompt, {}, context.count(4))
    yield from _of_model(context, "mixture", context.tiny("mixtral"), prompt, EXPERTS, context.count(4))
    if context.hub:
        model, prompt = context.hub_models()["SmolLM2"], Prompt(text=TEXTS["prose"])
        yield from _of_model(context, "SmolLM2", model, prompt, {}, 1)


def _of_model(
    context: Context, name: str, base: str, prompt: Prompt, config: dict[str, Any], rounds: int
) -> Iterator[Trial]:
    random = context.random("adapters", name)
    for number in range(rounds):
        folder, size = context.folder / "adapters" / f"{name}{number}", random.choice(SIZES)
        adapter = make_adapter(base, folder / "adapter", size, random.randrange(1 << 30), r=RANK, **config)
        sound, formats = make_merge(base, adapter, folder / "sound"), random.sample(FORMATS, len(FORMATS))
        for format, (kind, (factor, words)) in zip(formats, MISTAKES.items()):
            a, title = _unmerged(adapter, format), f"{name}, updates of {size}, {format}"
            both = case(a, in_format(sound, "torch", format), [prompt], STEPS)
            # A real model in int4 may be further from the original than --max-kl allows.
            honest = replace(HEALTHY, may_round_apart=format == "int4")
            yield Trial(title, name, both, honest, format, size, baselines=False)

            path = random.choice(adapted_modules(adapter))
            wrong = make_merge(base, adapter, folder / kind, mistake=scaled(factor, path))
            truth = fault_at(
                Place(("weights",), int(path.split(".")[2]), _tensors(path), causes=("weights",))
            )
            both = case(a, in_format(wrong, "torch", format), [prompt], STEPS)
            scorer = partial(_with_words, words)
            yield Trial(f"{title}, {path}", kind, both, truth, format, size, baselines=False, scorer=scorer)
        shutil.rmtree(folder)


def _unmerged(adapter: str, format: str) -> dict[str, Any]:
    return {"engine": "torch", "model": adapter, "dtype": "bfloat16" if format == "bfloat16" else "float32"}


def _tensors(path: str) -> tuple[str, ...]:
    own = path.rpartition(".")[2].removesuffix("_proj")
    others = {"o": ("attn_out",), "down": ("mlp_out",), "experts": ("mlp_out",), "base_layer": ("gate", "up")}
    return others.get(own, (own,))


def _with_words(words: str, result: Result, report: Report) -> Result:
    """Every wrong weight has a cause of the same kind, so the words decide."""
    if result.cause != "right":
        return result
    evidence = report.causes[0].evidence
    return replace(
        result, cause="right" if words in evidence else "none" if "no known" in evidence else "wrong"
    )
