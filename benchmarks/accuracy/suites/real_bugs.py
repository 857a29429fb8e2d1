"""Silent faults of published transformers releases, and healthy pairs of releases, each side through `requires`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.accuracy.context import Context, case
from benchmarks.accuracy.trial import HEALTHY, Place, Trial, Truth, fault_at
from bisect_cli.case.types import Prompt
from bisect_hooks.core.names import CACHES


def trials(context: Context) -> Iterator[Trial]:
    for file in sorted(context.cases.glob("*/case.json")) if context.cases else ():
        yield trial(file.parent.resolve(), json.loads(file.read_bytes()))


def trial(model: Path, known: Mapping[str, Any]) -> Trial:
    """`known` is a `case.json`: sides `a` and `b`, `token_ids`, `steps`, `truth`, and maybe `warmup_token_ids`."""
    requests = [known[key] for key in ("warmup_token_ids", "token_ids") if key in known]
    prompts = [Prompt(token_ids=tuple(ids), series="one" if len(requests) > 1 else None) for ids in requests]
    a, b = (_side(model, known[side]) for side in "ab")
    both = case(a, b, prompts, known["steps"])
    return Trial(model.name, model.name, both, _truth(known["truth"]), b.get("dtype", "float32"))


def _side(model: Path, known: Mapping[str, str]) -> dict[str, Any]:
    settings = {"engine": "torch", "model": str(model), **known}
    if (release := settings.pop("transformers")) != version("transformers"):
        settings["requires"] = f"transformers=={release}"
    return settings


def _truth(known: Mapping[str, Any]) -> Truth:
    if known["verdict"] == "agree":
        return HEALTHY
    stages, places = (known["stage"], known.get("also_stage")), []
    for tensor in known["tensor"]:
        position = known.get("cache_position", known["position"]) if tensor in CACHES else known["position"]
        positions = None if position is None else (position,)
        places.append(Place(stages, known["layer"], (tensor,), positions, known["causes"]))
    return fault_at(*places)
