"""What sentence-transformers' files make of a model's last hidden states: pooling, projections, normalisation."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.core.formats import widen
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.core.towers import HIDDEN, OUTPUT, offer_rows, tower_site

Function = Callable[[np.ndarray], np.ndarray]

# In the order in which sentence-transformers joins them. Each takes [token, channel].
POOLINGS: dict[str, Function] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    "lasttoken": lambda rows: rows[-1],
}
_ACTIVATIONS: dict[str, Function] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@dataclass(frozen=True)
class Step:
    name: str  # "pooling", "normalize", or "dense.N"
    function: Function  # of [row, channel]


def read_steps(folder: Path) -> tuple[Step, ...]:
    """Empty for a checkpoint that has no such files."""
    if not (folder / "modules.json").is_file():
        return ()
    steps: list[Step] = []
    try:
        for entry in json.loads((folder / "modules.json").read_bytes()):
            kind, place = entry["type"].rpartition(".")[2], folder / Path(entry["path"]).name
            if kind in ("Pooling", "Dense") and not (place / "config.json").is_file():
                raise ValueError(f"{place.name[:80]}/config.json is missing")
            if kind == "Pooling":
                steps.append(Step("pooling", partial(_pooled, _modes(read_json(place / "config.json")))))
            elif kind == "Normalize":
                steps.append(Step("normalize", _normalized))
            elif kind == "Dense":
                number = sum(step.name.startswith("dense") for step in steps)
                steps.append(Step(f"dense.{number}", _dense(place)))
            elif kind != "Transformer":
                raise Refusal(
                    f"{folder / 'modules.json'} has a module of the kind {kind[:40]}, which is not known here. "
                    "Take it out of both sides to compare the rest."
                )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(
            f"The modules that {folder / 'modules.json'} lists cannot be read ({error}). "
            "Copy or download the model again, with its folders."
        ) from None
    return tuple(steps)


def kind_of_logits(shape: tuple[int, ...]) -> str:
    """As `Description.gives`, for a classifier's logits [sequence, label] or [sequence, token, label]."""
    if len(shape) > 2:
        return "labels"
    return "label" if shape[-1] > 1 else "score"


def offer_output(
    tap: Tap, request: int, sequence: int, hidden: np.ndarray, steps: tuple[Step, ...], format: str
) -> np.ndarray:
    """Takes one sequence's output [row, channel] through the steps, in float32, and offers each result."""
    values = hidden
    if steps:
        values = offer_rows(tap, tower_site(request, sequence, HIDDEN), values, format)
    for step in steps:
        with np.errstate(all="ignore"):
            values = step.function(widen(values)).astype(np.float32)
        values = offer_rows(tap, tower_site(request, sequence, step.name), values)
    return offer_rows(tap, tower_site(request, sequence, OUTPUT), values, None if steps else format)


def _modes(config: dict[str, Any]) -> list[Function]:
    if named := config.get("pooling_mode"):
        return [POOLINGS[name] for name in ([named] if isinstance(named, str) else named)]
    keys = {name: [f"pooling_mode_{name}{end}" for end in ("", "_token", "_tokens")] for name in POOLINGS}
    return [POOLINGS[name] for name in POOLINGS if any(map(config.get, keys[name]))] or [POOLINGS["mean"]]


def _pooled(modes: list[Function], rows: np.ndarray) -> np.ndarray:
    return np.concatenate([mode(rows) for mode in modes])[None]


def _normalized(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def _dense(place: Path) -> Function:
    name = read_json(place / "config.json").get("activation_function", "Tanh")
    activation = _ACTIVATIONS[name.rpartition(".")[2]]
    file = TensorFile(place / "model.safetensors")
    weight = widen(file["linear.weight"])
    bias = widen(file["linear.bias"]) if "linear.bias" in file.shapes else 0
    return lambda rows: activation(rows @ weight.T + bias)
