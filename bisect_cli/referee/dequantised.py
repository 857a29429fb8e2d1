"""Hands a side's quantised weights to the reference, which then computes with what the side computed with."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from bisect_cli.recording.sources import Source
from bisect_cli.workers.tensors import save_tensors
from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import CALIBRATED, Fingerprint
from bisect_hooks.core.wire import to_json


@contextmanager
def dequantised(source: Source, trace: Trace) -> Iterator[str | None]:
    """The folder for `Replaying.weights`. None if the side has no such weights, or is a recording."""
    quantised = {
        layer: names
        for layer, prints in trace.manifest.weights_by_layer().items()
        if (names := _handed_over(prints))
    }
    if not quantised or not source.live:
        yield None
        return
    with source.temporary_folder() as folder:
        for layer, names in quantised.items():
            weights = source.weights(layer, names)
            save_tensors(
                folder / f"{layer}.safetensors",
                {name: weight.values for name, weight in weights.items()},
                {name: json.dumps(to_json(replace(w, values=np.empty(0)))) for name, w in weights.items()},
            )
        yield str(folder)


def _handed_over(prints: Mapping[str, Fingerprint]) -> list[str]:
    """A quantiser that calibrates may have folded scales into any weight of the layer."""
    calibrated = any(held.quantizer == CALIBRATED for held in prints.values())
    return [name for name, held in prints.items() if calibrated or integer_format(held.format)]
