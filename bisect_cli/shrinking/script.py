"""A short script that runs both sides of a shrunk case with their own libraries, and without bisect-cli."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from bisect_cli.case.secrets import REDACTED, redact
from bisect_cli.case.types import DEFAULT_STEPS, Case, Side
from bisect_cli.report.model import Report
from bisect_hooks.core.settings import family

SCRIPT = "code/reproduce.py"  # beside the config, it would be taken for the model's own code
FURTHER_STEPS = 4  # a fault in the cache reaches the logits only after the step that it is found in
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}  # some ten roundings of the coarser side

_OF_ANY = ("engine", "model", "dtype", "python", "requires", "names", "env.")
_WRITTEN_OUT = {
    "torch": (
        *("attention", "cache", "device", "autocast", "compile", "patch", "prefill_chunk", "prompt_lookup"),
        *("config.", "engine_args."),
    ),
    "mlx": ("prefill_step_size", "max_kv_size", "kv_bits", "kv_group_size", "quantized_kv_start", "patch"),
}
_OUR_OWN = ("jax", "reference")  # as side A, stock transformers stands in for them


def obstacle(case: Case, report: Report) -> str | None:
    """Why no script can be written, as the end of a sentence."""
    if report.output != "text":
        return "the model generates no text"
    for name, settings in _sides(case).items():
        engine = settings["engine"]
        if engine not in _WRITTEN_OUT:
            return f"side {name.upper()} runs on {engine}, and scripts are written for torch and mlx only"
        if engine == "mlx" and any(prompt.batch for prompt in case.prompts):
            return "it would need mlx-lm's batches"
        for key in settings:
            head, dot, rest = key.partition(".")
            if head + dot not in (*_OF_ANY, *_WRITTEN_OUT[engine]) or "." in rest:
                return f"it would need the setting {key}"
    return None


def script_for(case: Case, report: Report) -> str | None:
    """The case's paths are relative to the shrunk folder."""
    if obstacle(case, report):
        return None
    sides = _sides(case)
    batches: dict[object, list[list[int]]] = {}
    for number, prompt in enumerate(case.prompts):
        batches.setdefault(number if prompt.batch is None else prompt.batch, []).append(
            list(prompt.token_ids or ())
        )
    formats = [side.loaded.get("dtype") for side in (report.sides.a, report.sides.b)]
    formats += [settings.get(key) for settings in sides.values() for key in ("dtype", "autocast")]
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"repr": repr, "family": family}  # free text of the user's goes through repr
    template = environment.from_string(
        Path(__file__).with_name("script.py.jinja").read_text(encoding="utf-8")
    )
    return template.render(
        sides=sides,
        needs={name: _needs(settings) for name, settings in sides.items()},
        batches=list(batches.values()),
        steps=(case.options.steps or DEFAULT_STEPS) + FURTHER_STEPS,
        tolerance=max(_TOLERANCES.get(str(each), _TOLERANCES["float32"]) for each in formats),
    )


def _sides(case: Case) -> dict[str, dict[str, Any]]:
    a, b = _settings(case.a), _settings(case.b)
    if a == b and a["engine"] == "torch":
        a["cache"] = "none"
    elif a["engine"] in _OUR_OWN:
        overrides = {key: value for key, value in a.items() if key.startswith("config.")}
        a = {"engine": "torch", "model": a["model"], "dtype": "float32", "attention": "eager", **overrides}
    return {"a": a, "b": b}


def _settings(side: Side) -> dict[str, Any]:
    return {key: value for key, value in redact(side.settings).items() if REDACTED not in str(value)}


def _needs(settings: Mapping[str, Any]) -> str:
    """What the reader has to set up for this side."""
    words = [str(settings[key]) for key in ("python", "requires") if key in settings]
    return " ".join(words + [f"{name}={value}" for name, value in family(settings, "env.").items()])
