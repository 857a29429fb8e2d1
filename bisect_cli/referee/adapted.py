"""Hands the weights that either side's adapter changes to the reference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from bisect_cli.recording.passes import Traces
from bisect_cli.recording.sources import Source
from bisect_cli.referee.interface import Referee
from bisect_cli.workers.tensors import save_tensors
from bisect_hooks.core.formats import FLOATS, widen
from bisect_hooks.core.names import unlabel
from bisect_hooks.core.types import Weight

_NEAR = 0.02  # of a weight's size: more than any float format's rounding


def adapted_names(traces: Traces) -> dict[int | None, set[str]]:
    """By layer, the weights that an adapter changes on either side."""
    names: dict[int | None, set[str]] = {}
    for manifest in (traces.a.manifest, traces.b.manifest):
        for text, held in manifest.weights.items():
            if held.name in manifest.description.updates:
                layer, name = unlabel(text)
                names.setdefault(layer, set()).add(name)
    return names


@contextmanager
def adapted(source: Source, names: Mapping[int | None, set[str]], referee: Referee) -> Iterator[str | None]:
    """The folder for `Replaying.adapted`: a side's own values where only rounding can have moved them."""
    if not names:
        yield None
        return
    with source.temporary_folder() as folder:
        for layer, wanted in names.items():
            due, own = referee.weights(layer, sorted(wanted)), source.weights(layer, sorted(wanted))
            values = {
                name: (own[name] if _is_near(own.get(name), w) else w).values for name, w in due.items()
            }
            save_tensors(folder / f"{layer}.safetensors", values)
        yield str(folder)


def _is_near(own: Weight | None, due: Weight) -> bool:
    if own is None or own.format not in FLOATS or own.values.shape != due.values.shape:
        return False
    values = widen(due.values)
    return bool(np.linalg.norm(widen(own.values) - values) <= _NEAR * np.linalg.norm(values))
