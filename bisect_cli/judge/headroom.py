"""How near a float16 side comes to overflow, so that a run that passes here predicts one that fails elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from bisect_cli.judge.allowance import operands
from bisect_cli.judge.results import Headroom
from bisect_hooks.core.formats import FLOAT16_MAX
from bisect_hooks.core.names import NORMS
from bisect_hooks.core.row_blocks import block_by_block


def headroom(
    side: Literal["a", "b"], layer: int | None, tensors: Mapping[str, np.ndarray]
) -> Iterator[Headroom]:
    """`tensors` are one layer's, on the same rows; "in" is its input."""
    for tensor, values in tensors.items():
        peaks: dict[Literal["value", "square"], float] = {} if tensor == "in" else {"value": _peak(values)}
        inputs = [tensors[name] for name in operands(tensor, tensors)] if tensor in NORMS else []
        if len({part.shape for part in inputs}) == 1:
            with np.errstate(all="ignore"):
                peaks["square"] = _peak(np.sum(inputs, axis=0)) ** 2
        for what, peak in peaks.items():
            if peak:
                yield Headroom(
                    side=side, layer=layer, tensor=tensor, what=what, peak=peak, headroom=FLOAT16_MAX / peak
                )


def _peak(values: np.ndarray) -> float:
    return float(_row_peaks(values).max(initial=0))


@block_by_block
def _row_peaks(values: np.ndarray) -> np.ndarray:
    return np.max(np.abs(values), axis=1, where=np.isfinite(values), initial=0)
