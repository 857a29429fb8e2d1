"""What an adapter does to weights. An engine's `weights` have it merged in, and its `updates` show it alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.formats import widen
from bisect_hooks.core.types import Update, Weight

UPDATE = ":update"  # after a weight's name, it asks a worker for the update alone


def fetch_weights(engine: Engine, layer: int | None, names: Sequence[str]) -> dict[str, Weight]:
    """Those of `names` that the engine has."""
    held: dict[str, Weight] = {}
    if not all(name.endswith(UPDATE) for name in names):
        held |= engine.weights(layer)
    if any(name.endswith(UPDATE) for name in names):
        held |= {name + UPDATE: update for name, update in engine.updates(layer).items()}
    return {name: replace(held[name], values=np.asarray(held[name].values)) for name in names if name in held}


def split_like(parts: Mapping[str, Weight], whole: np.ndarray) -> dict[str, Weight]:
    """The update of a fused parameter, for each of the weights that were split from it, in their order."""
    axis = max(whole.ndim - 2, 0)
    ends = np.cumsum([part.values.shape[axis] for part in parts.values()])[:-1]
    pieces = zip(parts.items(), np.split(whole, ends, axis))
    return {name: Weight(values, "float32", part.name) for (name, part), values in pieces}


def merged(
    weights: Mapping[str, Weight], updates: Mapping[str, Weight], kinds: Mapping[str, Update]
) -> dict[str, Weight]:
    """In float32, but under the format of the weights before. `kinds` are by the updates' own names."""
    result = dict(weights)
    for name in weights.keys() & updates.keys():
        weight, update = weights[name], updates[name]
        if kinds[update.name].replaces:
            result[name] = replace(weight, values=update.values)
        elif weight.values.shape == update.values.shape:
            result[name] = replace(weight, values=widen(weight.values) + update.values)
    return result
