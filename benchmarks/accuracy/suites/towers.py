"""Encoders, encoder-decoders and models that read images or sound: healthy, and with faults drawn by seed."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.accuracy.architectures import CannotBuild
from benchmarks.accuracy.context import Context, case
from benchmarks.accuracy.tower_models import CLASS_OF, prompt_for, sample, tower_model
from benchmarks.accuracy.trial import Place, Trial, Truth, fault_at
from bisect_cli.case.types import Prompt
from bisect_cli.workers.models import resolve

SIZES = {"float32": (0.002, 0.05), "float16": (0.02, 0.2), "bfloat16": (0.1, 0.3)}
TRAINED = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "image",
    "openai/whisper-tiny": "audio",
    "google/flan-t5-small": None,
    "sentence-transformers/all-MiniLM-L6-v2": None,
    "google/vit-base-patch16-224": "image",
}
STEPS = 4
_KINDS = {
    r"cross|EncDec|encoder_attn": "cross-attention",
    r"projector|connector": "projector",
    r"pool|classif|score": "pooling or head",
}


def trials(context: Context) -> Iterator[Trial]:
    types = context.random("tower types").sample(
        list(CLASS_OF), min(context.count(len(CLASS_OF)), len(CLASS_OF))
    )
    for model_type in sorted(types):
        try:
            model = tower_model(context, model_type)
        except CannotBuild as error:
            print(f"  not built: {model_type}: {error}", file=sys.stderr)
            continue
        yield from _of_model(context, model_type, model, prompt_for(context, model_type), faults=3)
    for name, kind in TRAINED.items() if context.hub else ():
        prompt = Prompt(text="The ferry left the harbour at dawn.")
        if kind:
            prompt = Prompt(text="What is this?" if "VLM" in name else "", media=(sample(context, kind),))
        for trial in _of_model(context, name, str(resolve(name)), prompt, faults=0 if "VLM" in name else 2):
            yield replace(trial, kind=f"trained, {trial.kind}")


def _of_model(context: Context, name: str, model: str, prompt: Prompt, faults: int) -> Iterator[Trial]:
    for format in ("bfloat16", "float16"):
        both = case(_side(model, "float32"), _side(model, format), [prompt], STEPS)
        yield Trial(name, f"healthy {format}", both, Truth(may_round_apart=True), format, baselines=False)
    for number in range(faults):
        draw = context.random("tower fault", name, number)
        format = draw.choice(list(SIZES))
        yield planted(context, name, model, prompt, format, _target(model, draw), draw)


def planted(
    context: Context, name: str, model: str, prompt: Prompt, format: str, path: str, draw: random.Random
) -> Trial:
    how, size = draw.choice(["scale", "noise", "weight"]), draw.choice(SIZES[format])
    patch = context.patch("spoil", "tower_faults", path=path, how=how, size=size)
    both = case(_side(model, "float32"), _side(model, format) | {"patch": patch}, [prompt], STEPS)
    number = re.search(r"\.(\d+)\.", f"{path}.")
    causes = {"scale": ("scale",), "noise": (), "weight": ("weights", "quantization", "scale")}[how]
    layers = {int(number[1]) if number else None, None}
    places = [
        Place(("weights", "prefill", "decode"), n, None, causes=causes, modules=(path,)) for n in layers
    ]
    kind = next((kind for pattern, kind in _KINDS.items() if re.search(pattern, path)), "tower")
    return Trial(
        f"{name}: {how} {size} in {path}", kind, both, fault_at(*places), format, size, baselines=False
    )


def _side(model: str, format: str) -> dict[str, str]:
    return {"engine": "torch", "model": model, "dtype": format}


def _target(model: str, draw: random.Random) -> str:
    """A projection or a norm of one of the kinds, outside the decoder's own blocks, which other suites cover."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        modules = dict(getattr(transformers, config.architectures[0])(config).named_modules())
    by_kind: dict[str, list[str]] = {}
    for path, module in modules.items():
        kind = next((kind for pattern, kind in _KINDS.items() if re.search(pattern, path)), "tower")
        elsewhere = kind != "cross-attention" and re.search(r"decoder|language_model|lm_head|proj_out", path)
        # A language model takes its image from the tower's layers, and leaves the tower's own head unused.
        unused = (
            "vision" in path and re.search(r"\.head|post_layernorm", path) and hasattr(config, "text_config")
        )
        is_leaf = isinstance(module, torch.nn.Linear | torch.nn.LayerNorm | torch.nn.Conv1d | torch.nn.Conv2d)
        if is_leaf and not elsewhere and not unused:
            by_kind.setdefault(kind, []).append(path)
    return draw.choice(by_kind[draw.choice(sorted(by_kind))])
