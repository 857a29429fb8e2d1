"""Faults drawn by seed over kind, model, number format, layer, size and starting position.

A fault counts if it exceeds three times the healthy twin's error at its operation. It is placed if the report
names its layer, its tensor and a row that it spoils; "a later row" is one after the first that it clearly spoils.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
from safetensors.torch import load_file, save_file

from benchmarks.accuracy import faults, subjects, tables
from benchmarks.accuracy.context import FORMATS, Context, case, in_format, trusted
from benchmarks.accuracy.injection import Injection
from benchmarks.accuracy.subjects import PROMPT_LENGTH, Subject
from benchmarks.accuracy.trial import Place, Result, Trial, fault_at
from bisect_cli.case.types import Prompt
from bisect_hooks.core.names import CACHES
from tests.checkpoints import FAMILIES

EACH_KIND = 10
EACH_HUB_MODEL = 5
LOUD_TOKEN = 127


def trials(context: Context) -> Iterator[Trial]:
    models = [subjects.tiny(context, family) for family in FAMILIES]
    makers = dict.fromkeys(faults.KINDS, _operation) | {"two at once": _two, "overflow": _overflow}
    makers |= {f"{how} cache entry": _cache for how in ("stale", "shifted", "overwritten", "scaled")}
    makers |= {f"{how} weights": _weights for how in ("transposed", "swapped", "mis-packed", "scaled")}
    for kind, make in makers.items():
        random = context.random("injected", kind)
        formats = random.sample(FORMATS, len(FORMATS))
        for index in range(context.count(EACH_KIND)):
            yield make(context, kind, random, models, formats[index % len(formats)])
    for subject in random.sample(models, min(context.count(4), len(models))):
        yield from _promised(context, subject)
    for subject in subjects.from_the_hub(context):
        yield from _promised(context, subject)
        random = context.random("injected", subject.name)
        kinds = [kind for kind in faults.KINDS if faults.draw(kind, random, subject.spec, subject.length)]
        for index, kind in enumerate(random.sample(kinds, min(context.count(EACH_HUB_MODEL), len(kinds)))):
            yield _operation(context, kind, random, [subject], FORMATS[-1 - index % len(FORMATS)])


def table(results: Sequence[Result]) -> str:
    return tables.scores(results) + "\n\n" + tables.scores(results, by="format")


def _promised(context: Context, subject: Subject) -> Iterator[Trial]:
    layer = context.random("promised", subject.name).randrange(len(subject.spec.layers))
    norm = Injection(layer, ("attn_norm",), {"gain": 1.005}, ("norm", "scale"), size=0.005)
    yield subject.trial("0.5% on a norm in float16", [norm], "float16")
    scale = Injection(layer, ("attn",), {"scale": 1.05}, ("scale",), size=0.05)
    yield subject.trial("5% on the attention scale in bfloat16", [scale], "bfloat16")


def _operation(context: Context, kind: str, random: Random, models: Sequence[Subject], format: str) -> Trial:
    drawn = ((s, faults.draw(kind, random, s.spec, s.length)) for s in random.sample(models, len(models)))
    subject, injection = next((subject, injection) for subject, injection in drawn if injection)
    return subject.trial(
        kind, [injection], format, "jax" if len(models) > 1 and random.random() < 0.2 else "torch"
    )


def _two(context: Context, kind: str, random: Random, models: Sequence[Subject], format: str) -> Trial:
    subject = random.choice(models)
    while True:
        one, two = (
            faults.draw(k, random, subject.spec, subject.length) for k in random.sample(list(faults.KINDS), 2)
        )
        if one and two and (one.tensors != two.tensors or one.layer != two.layer):
            return subject.trial(kind, [one, two], format)


def _overflow(context: Context, kind: str, random: Random, models: Sequence[Subject], format: str) -> Trial:
    """One token's activations are massive, as in trained models, and one norm squares them in float16."""
    folder = context.folder / "loud"
    if not folder.exists():
        shutil.copytree(context.tiny("llama"), folder)
        weights = load_file(Path(context.tiny("llama")) / "model.safetensors")
        weights["model.embed_tokens.weight"][LOUD_TOKEN, 0] = 2000
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    ids = np.array(context.tokens(PROMPT_LENGTH).token_ids)
    ids[random.randrange(len(ids))] = LOUD_TOKEN
    subject = Subject("llama", str(folder), Prompt(token_ids=tuple(ids.tolist())), 4)
    norm = random.choice(["attn_norm", "mlp_norm"])
    injection = Injection(random.randrange(4), (norm,), {"narrow_squares": True}, ("overflow",))
    return subject.trial(kind, [injection], format)


def _cache(context: Context, kind: str, random: Random, models: Sequence[Subject], format: str) -> Trial:
    """A healthy cache holds exactly what was written, so every change counts."""
    subject, how = random.choice(models), kind.split()[0]
    draw = faults.Draw(random, subject.spec, random.randrange(len(subject.spec.layers)), subject.length)
    tensor, step, size = random.choice(CACHES), random.randrange(subject.steps), draw.size(0.01, 1)
    position = PROMPT_LENGTH - 1 + step if how == "stale" else random.randrange(1, PROMPT_LENGTH - 1)
    fault = {
        "how": how,
        "layer": draw.layer,
        "tensor": tensor,
        "step": step,
        "position": position,
        "size": size,
    }
    causes = ("cache", "scale") if how == "scaled" else ("cache",)
    place = Place(("decode" if step else "prefill",), draw.layer, (tensor,), (position,), causes)
    return _patched(context, kind, subject, "jax", format, "spoil_cache", fault, place)


def _weights(context: Context, kind: str, random: Random, models: Sequence[Subject], format: str) -> Trial:
    how, layer = kind.split()[0], random.randrange(4)
    if how == "scaled":
        subject = random.choice([s for s in models if s.name != "gpt2" and not s.spec.norm_offset])
        size = faults.Draw(random, subject.spec, layer, 0).size(0.02)
        fault = {"suffix": f".{layer}.input_layernorm.weight", "gain": 1 + size}
        place = Place(("weights",), layer, ("attn_norm",), causes=("weights", "scale", "norm"))
        format = format if format in FORMATS[:3] else random.choice(FORMATS[:3])
        return _patched(context, kind, subject, "torch", format, "scale_parameter", fault, place)
    subject = random.choice([s for s in models if s.spec.heads * s.spec.head_dim == s.spec.hidden])
    names = {
        "transposed": random.choice([("q",), ("attn_out",)]),
        "swapped": random.choice([("k", "v"), ("gate", "up") if subject.spec.gated else ("q", "k")]),
        "mis-packed": (random.choice(["q", "k", "v", "attn_out", "up", "mlp_out"]),),
    }[how]
    fault = {"how": how, "layer": layer, **dict(zip(("name", "other"), names))}
    place = Place(("weights",), layer, names, causes=("weights", "layout"))
    if how == "mis-packed":
        format, place = "int4", replace(place, causes=("weights", "layout", "quantization"))
    return _patched(context, kind, subject, "jax", format, "spoil_weight", fault, place)


def _patched(
    context: Context,
    kind: str,
    subject: Subject,
    engine: str,
    format: str,
    function: str,
    fault: dict,
    place: Place,
) -> Trial:
    b = in_format(subject.model, engine, format) | {"patch": context.patch(function, **fault)}
    both = case(trusted(subject.model), b, [subject.prompt], subject.steps)
    return Trial(f"{subject.name} on {engine} in {format}, {fault}", kind, both, fault_at(place), format)
