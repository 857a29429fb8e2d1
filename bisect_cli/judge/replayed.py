"""What a referee hands to the judge. It does not tell which referee made it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from bisect_cli.judge.faults import FaultContext
from bisect_cli.judge.rows import Compared
from bisect_cli.judge.weights import Distance
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.history import History
from bisect_hooks.core.types import Fingerprint, Weight
from bisect_hooks.decoder.referee import Replay


@dataclass
class SideWeights:
    """One side's weights of one layer, against the reference."""

    fingerprints: Mapping[str, Fingerprint]
    # For the referee: the side's own where they are honest, so that its kernels are held to float accuracy.
    used: dict[str, Weight] = field(default_factory=dict)
    actual: dict[str, Weight] = field(default_factory=dict)
    distances: dict[str, Distance] = field(default_factory=dict)
    slack: dict[str, float] = field(default_factory=dict)  # honest error that is not in `used`
    unloaded: Collection[str] = ()  # by the engine's own names
    # The true ones, with the scales that the side folded in.
    due: dict[str, Weight] = field(default_factory=dict)
    refolded: Collection[str] = ()  # those of `due` that have such scales

    @property
    def honest_error(self) -> float:
        """What rounding the weights, and the kernels' inputs, may add to the layer's drift."""
        weights = [found.error for found in self.distances.values() if not found.failing]
        inputs = [roundoff(p.input_format) for p in self.fingerprints.values() if p.input_format]
        return math.hypot(*weights, *inputs)


@dataclass(frozen=True)
class Replayed:
    """One side's layer, or one of the tensors outside the layers."""

    contexts: Mapping[str, FaultContext] = field(default_factory=dict)
    folded: frozenset[str] = frozenset()  # judged only at the end of their block
    # By cache: what it should hold, if the side did not record what it wrote.
    made: Mapping[str, Compared] = field(default_factory=dict)
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    again: Callable[[Mapping[str, Weight]], Replay] | None = None  # with other weights
    modules: Mapping[str, str] = field(default_factory=dict)  # by tensor, where the referee has every module
    conventions: frozenset[str] = frozenset()  # that differ, and were shown to change nothing


class Replayer(Protocol):
    """Takes one side's sequence through a referee."""

    def stage(
        self, layer: int | None, last: str, weights: SideWeights, caches: Sequence[History]
    ) -> Replayed:
        """Called for `embed`, each layer in order, `final_norm` and `logits`."""
