"""Writes the script from the sides' settings, or says why that cannot be done."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from bisect_cli.case.secrets import REDACTED, redact
from bisect_cli.case.types import DEFAULT_STEPS, Case, Side
from bisect_cli.report.model import Report
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.core.settings import Settings, family, nested
from bisect_hooks.decoder.config import override, text_config

FURTHER_STEPS = 4  # a fault in the cache reaches the logits only after the step that it is found in
# Some ten roundings of the coarser side. In float32, it is the least error that the judge would report.
_TOLERANCES = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 8e-2}

_OF_ANY_ENGINE = ("engine", "model", "dtype", "python", "requires", "names", "env.", "config.")
_OF_TORCH = (
    "attention",
    "autocast",
    "cache",
    "compile",
    "device",
    "engine_args.",
    "patch",
    "prefill_chunk",
    "prompt_lookup",
)
_OF_MLX_GENERATION = ("prefill_step_size", "max_kv_size", "kv_bits", "kv_group_size", "quantized_kv_start")
_WRITTEN_OUT = {"torch": _OF_TORCH, "mlx": (*_OF_MLX_GENERATION, "patch")}
_OUR_OWN = ("jax", "reference")  # as side A, stock transformers stands in for them


@dataclass(frozen=True)
class ScriptSide:
    """What a template needs to know of a side."""

    settings: dict[str, Any]
    arguments: dict[str, Any]  # handed to the library as they are
    config: dict[str, Any]  # the keys of config.json that the side changes


def settings_in_script(case: Case) -> dict[str, dict[str, Any]]:
    """By the side's name. Two equal sides show a fault of their cache, so A then runs without one."""
    a, b = _without_secrets(case.a), _without_secrets(case.b)
    if a == b and a["engine"] == "torch":
        a["cache"] = "none"
    elif a["engine"] in _OUR_OWN:
        overrides = {key: value for key, value in a.items() if key.startswith("config.")}
        a = {"engine": "torch", "model": a["model"], "dtype": "float32", "attention": "eager", **overrides}
    return {"a": a, "b": b}


def obstacle(case: Case, report: Report) -> str | None:
    """Why no script can be written, as the end of a sentence."""
    if report.output != "text":
        return "the model generates no text"
    for name, settings in settings_in_script(case).items():
        engine = settings["engine"]
        if engine == "vllm":  # all its settings are vLLM's own arguments
            continue
        if engine not in _WRITTEN_OUT:
            return (
                f"side {name.upper()} runs on {engine}, and scripts are written for torch, mlx and vllm only"
            )
        if engine == "mlx" and any(prompt.batch for prompt in case.prompts):
            return "it would need mlx-lm's batches"
        for key in settings:
            if _family_or_key(key) not in (*_OF_ANY_ENGINE, *_WRITTEN_OUT[engine]):
                return f"it would need the setting {key}"
    return None


def script_for(case: Case, report: Report, folder: Path) -> str:
    """For a case with no obstacle. Its paths are relative to `folder`, which holds the checkpoints."""
    loaded = {"a": report.sides.a.loaded, "b": report.sides.b.loaded}
    sides = {
        name: ScriptSide(settings, _arguments(settings, loaded[name]), _config_changes(settings, folder))
        for name, settings in settings_in_script(case).items()
    }
    formats = [each.get("dtype") for each in loaded.values()]
    formats += [side.settings.get(key) for side in sides.values() for key in ("dtype", "autocast")]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["repr"] = repr  # all free text of the user's goes through it
    return environment.get_template("reproduce.py.jinja").render(
        sides=sides,
        needs={name: _needs(side.settings) for name, side in sides.items()},
        edits_a_config=any(side.config for side in sides.values()),
        has_a_patch=any("patch" in side.settings for side in sides.values()),
        batches=_batches(case),
        steps=(case.options.steps or DEFAULT_STEPS) + FURTHER_STEPS,
        tolerance=max(_TOLERANCES.get(str(each), _TOLERANCES["float32"]) for each in formats),
    )


def _family_or_key(key: str) -> str:
    head, dot, _ = key.partition(".")
    return head + dot


def _without_secrets(side: Side) -> dict[str, Any]:
    return {key: value for key, value in redact(side.settings).items() if REDACTED not in str(value)}


def _batches(case: Case) -> list[list[list[int]]]:
    batches: dict[object, list[list[int]]] = {}
    for number, prompt in enumerate(case.prompts):
        batch = number if prompt.batch is None else prompt.batch
        batches.setdefault(batch, []).append(list(prompt.token_ids or ()))
    return list(batches.values())


def _arguments(settings: Settings, loaded: Settings) -> dict[str, Any]:
    if settings["engine"] == "mlx":
        return {key: settings[key] for key in _OF_MLX_GENERATION if key in settings}
    arguments = family(settings, "engine_args.")
    if settings["engine"] == "vllm":
        ours = {*_OF_ANY_ENGINE, "engine_args."} - {"dtype"}
        arguments |= {key: value for key, value in settings.items() if _family_or_key(key) not in ours}
        if "kv_cache_memory_bytes" in loaded:  # without it, vLLM on a CPU claims most of the memory
            arguments["kv_cache_memory_bytes"] = loaded["kv_cache_memory_bytes"]
    return nested(arguments)


def _config_changes(settings: Settings, folder: Path) -> dict[str, Any]:
    """One override may change several keys, as `rope_theta` changes `rope_parameters`."""
    if not (overrides := family(settings, "config.")):
        return {}
    written = read_json(folder / settings["model"] / "config.json")
    try:
        edited = override(written, overrides)
    except Refusal:  # a key that only the model's own library knows
        return nested(overrides)
    before = text_config(written)
    return {key: value for key, value in edited.items() if key not in before or before[key] != value}


def _needs(settings: Settings) -> str:
    """What the reader has to set up for this side."""
    words = [str(settings[key]) for key in ("python", "requires") if key in settings]
    return " ".join(words + [f"{name}={value}" for name, value in family(settings, "env.").items()])
