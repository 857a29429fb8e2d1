"""How a bundle's weights are stored, from which the limit is measured."""

from __future__ import annotations

from pathlib import Path

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.replies import Rounding
from bisect_hooks.engines.litert.bundles import open_bundle
from bisect_hooks.engines.litert.model import Model
from bisect_hooks.engines.litert.weights import formats_of


def rounding_of_bundle(path: Path, on_cpu: bool, dtype: str) -> Rounding | None:
    """By its coarsest weights. None if the litert engine cannot read the graph."""
    bundle = open_bundle(path)
    try:
        model = Model(bundle.model, path.name, bundle.embedder)
    except Refusal:
        return None
    formats = formats_of(model.decode, on_cpu)
    in_layers = [own for (layer, _), own in formats.items() if layer is not None]
    if not in_layers:
        return None
    weights = coarsest(stored for stored, _ in in_layers)
    inputs = next((rounded for _, rounded in in_layers if rounded), None)
    head = coarsest(stored for (layer, _), (stored, _) in formats.items() if layer is None)
    name = weights if dtype in (weights, "float32") else f"{dtype}, with {weights} weights"
    # TF32 rounds as float16 does, and never overflows: an overflow is a fault, not a part of the limit.
    return Rounding(name, weights, "tf32" if dtype == "float16" else dtype, inputs, head)
