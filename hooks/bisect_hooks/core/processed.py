"""What a side's processor makes of one prompt, before its model runs."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.towers import INPUTS, SHAPE, input_from_rows, tower_site
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Tokens

# A change that is no setting: the rate to which a sound is brought, whatever its processor is told.
FED_RATE = "fed_rate"


@dataclass(frozen=True)
class Processed:
    ids: Tokens
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # the model's further arguments
    digests: dict[str, str] = field(default_factory=dict)  # of those, which need not travel if they are equal
    by_token: tuple[str, ...] = ()  # the arrays whose second axis goes along the ids
    placeholders: Tokens = ()  # the ids in whose place the model puts what it makes of the files
    settings: dict[str, Any] = field(default_factory=dict)  # `image.size`, `audio.hop_length`, or the whole's
    maker: str = ""  # its classes, and their library's release
    notes: tuple[str, ...] = ()  # what it left out of a file


def same_layout(a: np.ndarray, b: np.ndarray | None) -> bool:
    return b is not None and np.squeeze(a).shape == np.squeeze(b).shape


def digests_of(arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """In float32, as a trace holds them."""
    return {
        key: f"{array.shape} {hashlib.sha256(np.ascontiguousarray(array, np.float32).data).hexdigest()}"
        for key, array in arrays.items()
        if array.size
    }


def recorded_inputs(trace: Trace, request: int, sequence: int) -> dict[str, np.ndarray]:
    """The arrays that the processor made for one sequence, as the model was given them."""
    inputs = {}
    for point in trace.points(request, sequence):
        if not point.startswith(INPUTS) or point.endswith(SHAPE):
            continue
        rows, shape = (trace.read(tower_site(request, sequence, name)) for name in (point, point + SHAPE))
        if rows is None or shape is None:
            continue
        try:
            inputs[point.removeprefix(INPUTS)] = input_from_rows(rows.values, shape.values)
        except (ValueError, IndexError, OverflowError):
            raise Refusal(
                f"The trace {trace.path} is damaged: its {point[:80]} has another shape than it says. "
                "Record it again."
            ) from None
    return inputs
