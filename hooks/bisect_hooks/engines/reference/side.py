"""One sequence of the side that is replayed: its rows, and the passes in which the reference follows it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import transformers

from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.names import BY_POSITION, label, unlabel
from bisect_hooks.core.tap import read_through_alias
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Request, Rows, Site

LONG_PASS = 256  # positions: from here on, it is worth the time to give memory back early


@dataclass(frozen=True)
class Given:
    steps: np.ndarray  # [row]
    positions: np.ndarray  # [row]
    values: np.ndarray  # [row, channel]
    format: str


@dataclass(frozen=True)
class Stretch:
    """Steps that build on one another. A step that recomputes older positions begins a new stretch."""

    trace: Trace
    request: int
    sequence: int
    steps: range

    @property
    def prompt_length(self) -> int:
        return len(self.trace.request(self.request).sequences[self.sequence])

    def as_request(self, stepwise: bool) -> Request:
        """Alone in its batch. Unless `stepwise`, all its tokens are one prefill, which leans on no cache."""
        alone = self.trace.request(self.request).alone(self.sequence)
        prompt, fed = alone.sequences[0], self.trace.fed(self.request, self.sequence)
        if not stepwise:
            return replace(alone, sequences=(prompt + fed[: self.steps[-1]],), steps=1, forced=None)
        start, stop = self.steps.start, self.steps.stop
        return replace(
            alone, sequences=(prompt + fed[:start],), steps=len(self.steps), forced=(fed[start:stop],)
        )

    def in_full(self, positions: np.ndarray) -> np.ndarray:
        return self.trace.manifest.watch.keeps_in_full(positions, self.prompt_length)

    def step_of(self, position: int) -> int:
        return max(position - self.prompt_length + 1, self.steps.start)

    def cache_formats(self, layer: int | None) -> set[str]:
        sites = (Site(self.request, self.sequence, self.steps.start, layer, cache) for cache in BY_POSITION)
        return {piece.format for site in sites for piece in self.trace.pieces(site)}

    def given(self, layer: int | None, tensor: str, positions: np.ndarray, width: int | None) -> Given | None:
        """The side's rows at those of the consecutive `positions` that it recorded. A `width` of None takes any."""
        first, last = int(positions[0]), int(positions[-1])
        parts, formats = [], []
        site = Site(self.request, self.sequence, self.step_of(first), layer, tensor)
        for steps, rows in _steps_through_alias(self.trace, site, self.step_of(last) + 1):
            if rows.values.shape[1] == (width := width or rows.values.shape[1]):
                kept = (first <= rows.positions) & (rows.positions <= last)
                own = slice(None) if kept.all() else kept
                parts.append((steps[own], rows.positions[own], rows.values[own]))
                formats.append(rows.format)
        if not any(len(steps) for steps, _, _ in parts):
            return None
        steps, places, values = (np.concatenate(column) for column in zip(*parts))
        return Given(steps, places, values, coarsest(formats))


def _steps_through_alias(trace: Trace, first: Site, stop: int) -> list[tuple[np.ndarray, Rows]]:
    """As `Trace.read_steps`. Where a tensor has no rows, it was the very array of its alias."""
    own = trace.read_steps(first, stop)
    alias = trace.manifest.description.aliases.get(label(first.layer, first.tensor))
    if alias is None:
        return own
    if not own:
        layer, tensor = unlabel(alias)
        return trace.read_steps(first._replace(layer=layer, tensor=tensor), stop)
    each = (read_through_alias(trace, first._replace(step=step)) for step in range(first.step, stop))
    return [(np.full(len(rows.positions), rows.site.step), rows) for rows in each if rows]


def is_foreign(side: Trace) -> bool:
    """Whether it ran on another library or release than the reference."""
    own = side.manifest.description
    return (
        own.engine not in ("torch", "reference")
        or own.versions.get("transformers") != transformers.__version__
    )


def stretches(trace: Trace, request: Request, sequence: int) -> Iterator[Stretch]:
    """Those of the first `request.steps` steps that the side ran."""
    layer = next(iter(trace.layers()), None)
    ran = [step for step in trace.steps(request.index, sequence, layer, "out") if step < request.steps]
    starts, known = [], set(ran)
    for step in ran:
        pieces = trace.pieces(Site(request.index, sequence, step, layer, "out"))
        newest = len(request.sequences[sequence]) - 1 + step
        if step - 1 not in known or any((piece.positions < newest).any() for piece in pieces):
            starts.append(step)
    for start, following in zip(starts, [*starts[1:], request.steps]):
        stop = ran[bisect_left(ran, following) - 1] + 1
        yield Stretch(trace, request.index, sequence, range(start, stop))
