"""A point that fails, and the one test that every cause of it has to pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.distance import distance, norms, rms
from bisect_hooks.core.measured import Reproduction
from bisect_hooks.core.names import STATES
from bisect_hooks.engines.reference.call import Call, Run
from bisect_hooks.engines.reference.points import Point
from bisect_hooks.engines.reference.side import Stretch

LEFT_OVER = 1 / 3  # of the error, at most
Change = AbstractContextManager[Any]
# What a change that makes no sense for this module ends in.
NONSENSE = (
    RuntimeError,
    TypeError,
    ValueError,
    IndexError,
    KeyError,
    AttributeError,
    ArithmeticError,
    AssertionError,
)


@dataclass(frozen=True)
class Culprit:
    call: Call
    run: Run
    point: Point
    path: str  # of the blamed module
    stretch: Stretch
    watcher: Any  # the decoder's AttentionWatcher; None in a tower
    positions: range  # of the pass under way

    @property
    def path_in_unit(self) -> str:
        return self.path[len(self.call.unit.path) + 1 :]

    @property
    def module(self) -> torch.nn.Module:
        return self.call.unit.module.get_submodule(self.path_in_unit)

    @property
    def is_finite(self) -> bool:
        return not np.isinf(self.point.errors).any()

    @property
    def is_state(self) -> bool:
        return self.point.key[1] in STATES

    @property
    def side_attributes(self) -> Mapping[str, Mapping[str, Any]]:
        return self.stretch.trace.manifest.description.attributes

    def parts(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """The module and all within it, each by its path from the module."""
        return self.module.named_modules()

    def values_with(self, change: Change) -> np.ndarray | None:
        """[row, channel]: the point as the reference makes it while `change` is in force."""
        try:
            point = self.call.run(self.run.left_out, change, until=self.point.key).points.get(self.point.key)
        except NONSENSE:
            return None
        return point.expected if point and point.expected.shape == self.point.expected.shape else None

    def left_by(self, values: np.ndarray | None) -> float | None:
        """The error that is left, if `values` take most of it away and bring each failing row within its allowance."""
        if values is None:
            return None
        point, failing = self.point, self.point.failing
        scale = np.maximum(point.scale, norms(point.given.values))
        gaps, before = (
            distance(each, point.given.values, scale)[failing] for each in (values, point.expected)
        )
        within = (gaps <= point.allowances[failing]).all() and rms(gaps) <= LEFT_OVER * rms(before)
        return rms(gaps) if within else None

    def test(self, change: Change, kind: str, claim: str, advice: str) -> Iterator[Reproduction]:
        """`claim` is a sentence without its subject, the side, and without its full stop."""
        values, point = self.values_with(change), self.point
        if values is not None and (left := self.left_by(values)) is not None:
            if (distance(values, point.given.values, point.scale) > point.allowances)[~point.failing].any():
                claim += f" (not in every row: first at position {point.given.positions[point.failing][0]:,})"
            yield Reproduction(kind, claim, advice, left)

    def fit(self, change_to: Callable[[float], Change], start: float) -> float | None:
        """The number, of the same sign as `start`, that brings the failing rows nearest. Secant steps on its log."""
        failing, scale = self.point.failing, self.point.scale[self.point.failing, None]

        def residual(values: np.ndarray) -> np.ndarray:
            return ((self.point.given.values - values)[failing] / scale).astype(np.float64).ravel()

        logs, residuals = [0.0], [residual(self.point.expected)]
        following = 0.5  # the log of the next factor to try
        for _ in range(10):
            values = self.values_with(change_to(start * float(np.exp(following))))
            if values is None or not np.isfinite(values[failing]).all():
                return None
            logs.append(following)
            residuals.append(residual(values))
            slope = (residuals[-2] - residuals[-1]) / (logs[-1] - logs[-2])
            along = abs(slope @ residuals[-2]) / max(
                np.linalg.norm(slope) * np.linalg.norm(residuals[-2]), 1e-300
            )
            if len(logs) == 2 and along < 0.2:  # the number has no bearing on this error
                return None
            step = float(np.clip(slope @ residuals[-1] / max(slope @ slope, 1e-300), -3, 3))
            following += step
            if abs(step) < 1e-5:
                break
        return start * float(np.exp(following))


@contextmanager
def with_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def with_output(module: torch.nn.Module, make: Callable[[Any, Any], Any]) -> Iterator[None]:
    """`make` is given the module's first input and its output. It comes before the tap, which may override it."""

    def hook(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        return make(next(iter([*args, *kwargs.values()])), output)

    with module.register_forward_hook(hook, with_kwargs=True, prepend=True):
        yield
