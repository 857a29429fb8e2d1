"""Differences before the first layer and after the last, each planted on either side, in files or by a patch.

Whether one changes the answer is asked of transformers alone. If it does, "agree" is false. If it does not, the
report must still diverge or list it.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.accuracy.context import Context, case
from benchmarks.accuracy.tables import grouped
from benchmarks.accuracy.tables import table as as_table
from benchmarks.accuracy.trial import Result, Trial
from bisect_cli.case.types import Prompt
from bisect_cli.report.model import Report
from bisect_hooks.core.user_code import load_function
from tests.chat_models import TEMPLATE, edited_copy, make_chat_model

STEPS = 8
FAMILIES = ("llama", "qwen3", "gemma", "gpt2", "mistral", "phi3")
SENTENCE = "the ferry left at dawn and by noon no one on board had seen an island"
OUTCOMES = ("found", "listed", "false agree", "not listed", "wrong side", "other place", "false alarm")
_LISTED = ("generation", "template")


@dataclass(frozen=True)
class Plant:
    kind: str
    stages: tuple[str, ...]
    file: str = ""
    changes: dict[str, Any] = field(default_factory=dict)
    patch: str = ""  # the body of a function of `model`
    chat: bool = False


def trials(context: Context) -> Iterator[Trial]:
    for number in range(context.count(3)):
        draw = context.random("round the layers", number)
        family = draw.choice(FAMILIES)
        model = make_chat_model(context.folder / f"chat-{number}", family, draw.randrange(1 << 30))
        text = " ".join(draw.choices(SENTENCE.split(), k=12))
        _, tokens, said = _behaviour(model, None, Prompt(text=text))
        for index, plant in enumerate(_plants(draw, tokens, said)):
            for side in "ab":
                yield _trial(context, draw, model, text, plant, side, f"{family} {number}.{index}{side}")
        for index, plant in enumerate(_generation_plants(draw, tokens, said)):
            folder = edited_copy(
                model, context.folder / f"both-{number}-{index}", plant.file, **plant.changes
            )
            a, b = ({"engine": engine, "model": str(folder)} for engine in draw.sample(["jax", "torch"], 2))
            both = case(a | {"dtype": "float32"}, b | {"dtype": _format(draw)}, [Prompt(text=text)], STEPS)
            name = f"{family} {number}, both with {plant.changes}"
            yield Trial(name, "healthy", both, baselines=False, scorer=_score_healthy)


def _generation_plants(draw: random.Random, tokens: Sequence[int], said: str) -> Iterator[Plant]:
    def plant(kind: str, **changes: Any) -> Plant:
        return Plant(kind, ("sampling",), "generation_config.json", changes)

    step = draw.randrange(1, len(tokens) - 1) if len(tokens) > 2 else 0
    yield plant("processors", repetition_penalty=draw.choice([1.1, 1.6, 5.0]))
    yield plant("processors", no_repeat_ngram_size=draw.choice([1, 2]))
    yield plant("processors", suppress_tokens=[tokens[step]])
    yield plant("processors", begin_suppress_tokens=[tokens[0]])
    yield plant("processors", bad_words_ids=[list(tokens[step : step + 2])])
    yield plant("processors", sequence_bias=[[[draw.randrange(5, 128)], draw.choice([1.0, 8.0])]])
    yield plant("stops", eos_token_id=[2, tokens[step]])
    yield plant("stops", eos_token_id=[2, draw.randrange(5, 128)])
    yield plant("stops", stop_strings=[said.strip()[1:3]])
    yield plant("sampler", do_sample=True, temperature=draw.choice([0.6, 5.0]))


def _plants(draw: random.Random, tokens: Sequence[int], said: str) -> Iterator[Plant]:
    for plant in _generation_plants(draw, tokens, said):
        yield plant
        lines = [f"model.generation_config.{key} = {value!r}" for key, value in plant.changes.items()]
        yield Plant(plant.kind, plant.stages, patch="; ".join(lines))
    wrapped = f"model.generate = functools.partial(model.generate, suppress_tokens=[{draw.choice(tokens)}])"
    yield Plant("processors", ("sampling",), patch=wrapped)
    for token in (2, draw.choice(tokens)):
        bias = f"{draw.choice([-6, -1, 1, 6])} * (torch.arange(128) == {token})"
        hook = f"model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + {bias})"
        yield Plant("one logit", ("prefill", "decode"), patch=hook)
    for old, new in (
        (": ", ":"),
        ("{{ bos_token }}", ""),
        ("assistant:", "model:"),
        ("m.content", "m.content[1:]"),
    ):
        changes = {"chat_template": TEMPLATE.replace(old, new)}
        yield Plant("templates", ("tokens",), "tokenizer_config.json", changes, chat=draw.random() < 0.7)
    yield Plant("special tokens", ("tokens",), "tokenizer.json", {"post_processor": None})
    yield Plant("special tokens", ("tokens",), "tokenizer_config.json", {"bos_token": "<pad>"}, chat=True)
    yield Plant("special tokens", ("tokens",), "tokenizer_config.json", {"eos_token": "<|turn|>"}, chat=True)
    for decoder in (None, {"type": "Fuse"}, {"type": "Replace", "pattern": {"String": "▁"}, "content": ""}):
        yield Plant("detokenising", ("sampling",), "tokenizer.json", {"decoder": decoder})


def _format(draw: random.Random) -> str:
    return draw.choice(["float32", "bfloat16"])


def _trial(
    context: Context, draw: random.Random, model: Path, text: str, plant: Plant, side: str, name: str
) -> Trial:
    sides = {own: {"engine": draw.choice(["jax", "torch"]), "model": str(model)} for own in "ab"}
    folder, patch = model, None
    if plant.patch:
        file = context.folder / f"{name}.py"
        file.write_text(f"import functools, torch\ndef apply(model):\n    {plant.patch}\n", encoding="utf-8")
        patch = f"{file}:apply"
        sides[side] |= {"engine": "torch", "patch": patch}
    else:
        folder = edited_copy(model, context.folder / name, plant.file, **plant.changes)
        sides[side]["model"] = str(folder)
    prompt = Prompt(messages=({"role": "user", "content": text},)) if plant.chat else Prompt(text=text)
    shows = _behaviour(folder, patch, prompt) != _behaviour(model, None, prompt)
    format = _format(draw)
    both = case(sides["a"] | {"dtype": "float32"}, sides["b"] | {"dtype": format}, [prompt], STEPS)
    scorer = functools.partial(_score, plant, side, shows)
    name = f"{name}, B in {format}: {plant.patch or plant.changes}"
    return Trial(name, plant.kind, both, format=format, baselines=False, scorer=scorer)


def _behaviour(folder: Path, patch: str | None, prompt: Prompt) -> tuple[list[int], list[int], str]:
    """The prompt's ids, the greedy tokens up to a stop, and their text."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if patch:
        load_function(patch)(model)
    if prompt.messages:
        ids = tokenizer.apply_chat_template(list(prompt.messages), add_generation_prompt=True)["input_ids"]
    else:
        ids = tokenizer(prompt.text)["input_ids"]
    whole = model.generate(torch.tensor([ids]), max_new_tokens=STEPS, do_sample=False, tokenizer=tokenizer)
    tokens = whole[0, len(ids) :].tolist()
    return ids, tokens, tokenizer.decode(tokens)


def _score(plant: Plant, side: str, shows: bool, result: Result, report: Report) -> Result:
    if report.verdict == "agree":
        listed = any(note.kind in _LISTED for note in report.not_checked)
        outcome = "false agree" if shows else "listed" if listed else "not listed"
    elif report.first is None or report.first.stage not in plant.stages:
        outcome = "other place"
    else:
        outcome = "found" if report.first.side in (side, None) else "wrong side"
    named = report.first is not None and report.first.side == side
    return replace(
        result, faulty=True, right=outcome in ("found", "listed"), outcome=outcome, side_named=named
    )


def _score_healthy(result: Result, report: Report) -> Result:
    right = report.verdict == "agree" and not any(note.kind in _LISTED for note in report.not_checked)
    return replace(result, right=right, outcome="" if right else "false alarm")


def table(results: Sequence[Result]) -> str:
    groups = grouped(results, lambda result: result.kind)
    groups["**all planted**"] = [result for result in results if result.faulty]
    rows = [
        [
            kind,
            len(group),
            *(sum(r.outcome == o for r in group) for o in OUTCOMES),
            sum(r.side_named for r in group),
        ]
        for kind, group in groups.items()
    ]
    return as_table(["kind", "trials", *OUTCOMES, "side named"], rows)
