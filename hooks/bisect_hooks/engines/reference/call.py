"""One call of a layer, or of a module outside the layers, which can be made again in other ways."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.names import STATES
from bisect_hooks.engines.reference.points import Key, Point
from bisect_hooks.engines.reference.snapshot import CallSnapshot
from bisect_hooks.engines.reference.twin import FLOAT32_ROUNDINGS, Overflow, Twin
from bisect_hooks.engines.torch.layout import Member

TWINS = 2  # before a row is doubted
FURTHER_TWINS = 4  # before a row that is less than DOUBTFUL times over its allowance is blamed
DOUBTFUL = 2.0
_CONTRARY_SEED, _WIDE_SEED = 100, 200  # so that these twins draw other noise than the plain ones


class Reached(BaseException):
    """Ends a run at the point that was asked for."""


@dataclass
class Run:
    """What one run of a call met, in order."""

    left_out: Collection[str] = ()  # tensors at which it goes on from its own values
    twin: Twin | None = None
    silent: bool = False  # it goes on from its own values everywhere
    points: dict[Key, Point] = field(default_factory=dict)
    values: dict[Key, np.ndarray] = field(default_factory=dict)  # of a twin, which makes no points of its own
    after_choice: set[Key] = field(default_factory=set)
    after_coarse_rounding: set[Key] = field(default_factory=set)
    # The twin's first overflow, by each point that follows it.
    overflows: dict[Key, Overflow] = field(default_factory=dict)
    modules: dict[Key, str] = field(default_factory=dict)  # the path of the module that makes each point
    offered: dict[Key, int] = field(default_factory=dict)  # how many rows each point of a tower has
    until: Key | None = None  # the run ends here
    output: Any = None

    def keep_twins(self, key: Key, values: np.ndarray) -> None:
        """The twin's values at a point, with what it has met on the way there."""
        assert self.twin is not None
        self.values[key] = values
        if self.twin.scores:
            self.after_choice.add(key)
        if self.twin.rounded_coarsely:
            self.after_coarse_rounding.add(key)
        if self.twin.overflow:
            self.overflows[key] = self.twin.overflow

    def failing(self) -> list[Key]:
        return [key for key, point in self.points.items() if point.failing.any()]

    def is_over(self) -> bool:
        return any(point.over.any() for point in self.points.values())


@dataclass(frozen=True)
class Surroundings:
    """What a call needs of the replay that it is part of."""

    begin: Callable[[Run | None], None]  # the tap reports to this run from now on
    new_twin: Callable[[int, Twin | None], Twin]
    in_side_format: Callable[[Member], AbstractContextManager[torch.dtype]]  # weights and state, for a twin
    offered: set[Key]


class Call:
    def __init__(
        self,
        unit: Member,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        around: Surroundings,
    ) -> None:
        self.unit, self._around = unit, around
        self._function, self._args, self._kwargs = function, args, kwargs
        self._before = self._snapshot()
        self._ran = False
        self.twins: list[Run] = []  # of the latest measurement

    def run(
        self,
        left_out: Collection[str],
        change: AbstractContextManager[Any] | None = None,
        until: Key | None = None,
    ) -> Run:
        """In float32, with `change` in force. The cache is then as this run leaves it."""
        return self._run(Run(left_out, until=until), change or nullcontext())

    def instead(self, function: Callable[[], Any]) -> Any:
        """What `function` gives in the place of the call, with the tap silent."""
        self._before.restore()
        self._around.begin(Run(silent=True))
        try:
            return function()
        finally:
            self._around.begin(None)

    def measure(self, run: Run) -> None:
        """Draw twins for as long as they may clear a row. Few points need any."""
        if not run.is_over():
            return
        with self.aside():
            self.twins = []
            for number in range(TWINS + FURTHER_TWINS):
                twin = self._add_twin(run, number, None)
                if twin.scores and number == 0 and run.is_over():
                    self._add_twin(run, _CONTRARY_SEED + number, twin)
                # Where the side's rows are finite, it computed them wider.
                if twin.overflow and run.is_over():
                    self._add_twin(run, _WIDE_SEED + number, None, wide=True)
                if not run.is_over() or (number + 1 >= TWINS and not _is_doubtful(run)):
                    break

    def aside(self) -> ExitStack:
        """Runs within the block leave no mark."""
        stack = ExitStack()
        stack.callback(self._snapshot().restore)
        return stack

    def _add_twin(self, run: Run, seed: int, earlier: Twin | None, wide: bool = False) -> Twin:
        twin = self._around.new_twin(seed, earlier)
        if wide:
            twin.in_float32(roundoff("float32") * FLOAT32_ROUNDINGS)
        try:
            drawn = self._run(Run(run.left_out, twin), nullcontext())
        except (RuntimeError, TypeError):  # the CPU lacks an operator in the side's format
            twin = twin.in_float32()
            drawn = self._run(Run(run.left_out, twin), nullcontext())
        self.twins.append(drawn)
        for key, point in run.points.items():
            if key in drawn.values and drawn.values[key].shape == point.expected.shape:
                if key in drawn.after_coarse_rounding:
                    point.allow_coarse_rounding()
                after_choice = key in drawn.after_choice and key[1] not in STATES
                point.add_twin(drawn.values[key], after_choice, contrary=earlier is not None)
        _settle_choices(run)
        return twin

    def _run(self, run: Run, change: AbstractContextManager[Any]) -> Run:
        if self._ran:
            self._before.restore()
        self._ran = True
        with ExitStack() as stack:
            stack.enter_context(change)
            args, kwargs = self._args, self._kwargs
            if run.twin is not None:
                if not run.twin.stays_wide:
                    dtype = stack.enter_context(self._around.in_side_format(self.unit))
                    args = [_cast(arg, dtype) for arg in args]
                    kwargs = {key: _cast(value, dtype) for key, value in kwargs.items()}
                stack.enter_context(run.twin)
            self._around.begin(run)
            stack.callback(self._around.begin, None)
            with suppress(Reached):
                run.output = self._function(*args, **kwargs)
        return run

    def _snapshot(self) -> CallSnapshot:
        arguments = [*self._args, *self._kwargs.values(), self._around.offered]
        return CallSnapshot(self.unit.module, arguments, self.unit.layer)


def _settle_choices(run: Run) -> None:
    """A near-tie can excuse what a module puts out beside its choice only where that choice really differs."""
    choices = [point for point in run.points.values() if point.whole_numbers]
    for choice in choices:
        for key, point in run.points.items():
            is_beside = run.modules[key] == run.modules[choice.key] and ":output" in key[1]
            if is_beside and not point.whole_numbers:
                point.decide(choice.given.positions[choice.errors == 0])


def _is_doubtful(run: Run) -> bool:
    points = [run.points[key] for key in run.failing()]
    return any((point.errors / point.allowances)[point.failing].max() < DOUBTFUL for point in points)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """A mask's least value becomes the narrower format's least. Lists and tables are state, and stay as they are."""

    def cast(item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or item.dtype is not torch.float32 or dtype is torch.float32:
            return item
        return item.clamp(min=torch.finfo(dtype).min).to(dtype)

    return tree_map(cast, value) if isinstance(value, tuple | torch.Tensor) else value
