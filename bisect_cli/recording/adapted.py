"""A checkpoint as a side's adapter leaves it: the standard for that side, and for the adapter's merge."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from bisect_hooks.core.types import Description, Weight
from bisect_hooks.core.updates import merged
from bisect_hooks.decoder.checkpoint import Checkpoint

Updates = Callable[[int | None, Sequence[str]], Mapping[str, Weight]]


def with_updates(
    weights: Mapping[str, Weight], updates: Mapping[str, Weight], side: Description
) -> dict[str, Weight]:
    """Nothing has rounded the sums, so they count as float32."""
    return {
        name: replace(weight, format="float32") if name in updates and weight.values.itemsize == 4 else weight
        for name, weight in merged(weights, updates, side.updates).items()
    }


class AdaptedCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, side: Description, updates: Updates) -> None:
        vars(self).update(vars(base))
        self.base, self._side, self._updates = base, side, updates
        if side.spec and any(kind.replaces for kind in side.updates.values()):
            self.spec = replace(base.spec, vocab=side.spec.vocab)

    def weights(self, layer: int | None) -> dict[str, Weight]:
        weights = self.base.weights(layer)
        return with_updates(weights, self._updates(layer, list(weights)), self._side)
