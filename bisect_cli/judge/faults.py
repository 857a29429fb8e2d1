"""What the judge finds, and all that a cause needs in order to be tested."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bisect_cli.judge.results import Blame, Cause, Finding, Method
from bisect_cli.judge.rows import Compared
from bisect_hooks.core.history import History
from bisect_hooks.core.measured import Reproduction
from bisect_hooks.core.names import IN_LAYER, OUTSIDE
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Weight

MOST_TOLD_APART = 64  # each test of causes costs replays, and a ruined model fails in hundreds of places


@dataclass(frozen=True)
class FaultContext:
    """A faulty operation, or cache, with everything around it."""

    compared: Compared
    prompt_length: int
    spec: Spec | None = None  # the referee's
    loaded: Spec | None = None  # the blamed side's, as it loaded it
    # The layer's tensors on the rows of `compared`: the side's own, else the referee's. "in" is its input.
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    weights: Mapping[str, Weight] = field(default_factory=dict)
    keys: History | None = None
    values: History | None = None
    # The culprit again, under another Spec or other weights. None when the referee is not the decoder.
    redo: Callable[[Spec, Mapping[str, Weight]], np.ndarray] | None = None
    unrecorded: frozenset[str] = frozenset()  # those of `tensors` that are the referee's
    reproductions: Sequence[Reproduction] = ()  # changes to the reference that gave the side's values

    def about(self, compared: Compared) -> FaultContext:
        return replace(self, compared=compared)


@dataclass(frozen=True)
class WeightContext:
    """A wrong weight, among its layer's."""

    layer: int | None
    name: str
    spec: Spec | None
    reference: Mapping[str, Weight]
    actual: Mapping[str, Weight]
    reference_at: Callable[[int | None], Mapping[str, Weight]]  # another layer's


@dataclass(frozen=True)
class Fault:
    finding: Finding
    context: FaultContext | WeightContext | None = None
    rank: float | None = None  # in its layer's order of execution, for a tensor that has no name of ours
    # If so, `rank` is its place among all points of the towers, which precede the decoder.
    in_tower: bool = False

    @property
    def order(self) -> tuple[float, ...]:
        """The earliest request, then step, then tensor in execution order, then position."""
        found = self.finding
        position = -1 if found.position is None else found.position
        return found.request, found.step, *self._place(), position, found.side == "a"

    def _place(self) -> tuple[float, float]:
        """The layer, which is negative before the first and infinite after the last, and the place within it."""
        found = self.finding
        if found.stage == "tokens":
            return -2.0, 0.0
        if found.stage == "sampling":
            return np.inf, 2.0
        if self.in_tower:
            return -1.5, self.rank or 0.0
        tensor = found.tensor.split(".")[0] if found.stage == "weights" else found.tensor
        if found.layer is not None:
            return found.layer, IN_LAYER.index(tensor) if tensor in IN_LAYER else self.rank or 0.0
        if tensor not in OUTSIDE and self.rank is not None:
            is_before_layers = self.rank < 0
            return -1.0 if is_before_layers else np.inf, self.rank % 1 - 1
        if tensor == "embed":
            return -1.0, 0.0
        return np.inf, 1.0 if tensor == "logits" else 0.0


def finding(
    compared: Compared, request: int, method: Method, side: Blame | None, head_dim: int | None
) -> Finding:
    """The first position is only a crossing, which moves with the allowance: the worst row goes with it."""
    first, failing = compared.first_failing(), np.flatnonzero(compared.failing)
    worst = failing[np.argmax(compared.errors[failing])]
    step = int(compared.steps[first])
    return Finding(
        stage="decode" if step else "prefill",
        request=request,
        step=step,
        layer=compared.layer,
        tensor=compared.tensor,
        position=int(compared.positions[first]),
        side=side,
        error=float(compared.errors[first]),
        threshold=float(compared.allowances[first]),
        method=method,
        rows=len(failing),
        worst_position=int(compared.positions[worst]),
        worst_error=float(compared.errors[worst]),
        detail=compared.detail(first, head_dim),
    )


def with_causes(found: Finding, *causes: Cause) -> Finding:
    return found.model_copy(update={"causes": [*found.causes, *causes]})


class Faults:
    """Independent faults. One tensor that fails in many layers or requests is one fault, at its earliest place.

    With `cause_of`, a layer is a fault of its own if it has a confirmed cause of another kind.
    """

    def __init__(self, cause_of: Callable[[Fault], str | None] | None = None) -> None:
        self._earliest: dict[tuple[object, ...], Fault] = {}
        self._layers: dict[tuple[object, ...], set[int]] = {}
        self._cause_of = cause_of
        self._causes: dict[tuple[object, ...], str | None] = {}  # by key and layer

    def add(self, fault: Fault) -> None:
        found = fault.finding
        stage = "run" if found.stage in ("prefill", "decode") else found.stage
        key: tuple[object, ...] = (stage, found.tensor, "a" if found.side == "a" else "b")
        if (
            found.method == "replay"
            and key in self._earliest
            and (usual := self._cause(key, self._earliest[key]))
        ):
            own = self._cause(key, fault)
            key += (own,) if own not in (None, usual) else ()
        if key not in self._earliest or fault.order < self._earliest[key].order:
            self._earliest[key] = fault
        self._layers.setdefault(key, set()).update(() if found.layer is None else (found.layer,))

    def ordered(self) -> list[Fault]:
        faults = [
            Fault(
                fault.finding.model_copy(update={"layers": sorted(self._layers[key])}),
                fault.context,
                fault.rank,
            )
            for key, fault in self._earliest.items()
        ]
        return sorted(faults, key=lambda fault: fault.order)

    def _cause(self, key: tuple[object, ...], fault: Fault) -> str | None:
        place = (*key, fault.finding.layer)
        if self._cause_of and place not in self._causes and len(self._causes) < MOST_TOLD_APART:
            self._causes[place] = self._cause_of(fault)
        return self._causes.get(place)

    def __bool__(self) -> bool:
        return bool(self._earliest)
