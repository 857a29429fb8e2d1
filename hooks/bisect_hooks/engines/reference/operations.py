"""The reference's modules, with its names for their tensors and weights: what other engines are matched with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bisect_hooks.core.types import Operation
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.weights import find_weights


def operations_of(model: Any, layout: Layout) -> Iterator[Operation]:
    at = {(point.path, point.at): point.tensors for point in layout.points}
    for layer in (None, *range(len(layout.layers))):
        members = [member for member in layout.members if member.layer == layer]
        keys: dict[str, list[str]] = {}
        for key, _, name, _ in find_weights(model, layout, layer):
            owners = [member.path for member in members if name.startswith(f"{member.path}.")]
            keys.setdefault(max(owners, key=len, default=""), []).append(key)
        for member in members:
            own = tuple(keys.get(member.path, ()))
            outputs = at.get((member.path, "linear")) or at.get((member.path, "output")) or (member.output,)
            [input] = at.get((member.path, "input"), (member.input,))
            if layer is not None and member.path == layout.layers[layer].path:
                yield Operation(layer, "", weights=own)
            elif len(outputs) == 1:
                yield Operation(layer, member.name, outputs[0], input, own)
            else:  # a fused projection, whose parts a port may keep apart
                for part in outputs:
                    weights = tuple(key for key in own if key.removesuffix(".bias") == part)
                    yield Operation(layer, member.name, part, input, weights)
