"""Hands a side's quantised weights to the reference, which then computes with what the side computed with."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from bisect_cli.recording.sources import Source
from bisect_cli.referee.weights import fingerprints_by_layer
from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.tensorfile import write_tensors
from bisect_hooks.core.trace import Trace


@contextmanager
def dequantised(source: Source, trace: Trace) -> Iterator[str | None]:
    """The folder for `Replaying.weights`. None if the side has no such weights, or is a recording."""
    quantised = {
        layer: names
        for layer, prints in fingerprints_by_layer(trace).items()
        if (names := [name for name, held in prints.items() if integer_format(held.format)])
    }
    if not quantised or not source.live:
        yield None
        return
    folder = source.scratch()
    try:
        for layer, names in quantised.items():
            weights = source.weights(layer, names)
            write_tensors(
                folder / f"{layer}.safetensors",
                {name: weight.values for name, weight in weights.items()},
                {name: weight.format for name, weight in weights.items()},
            )
        yield str(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
