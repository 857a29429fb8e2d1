"""One layer's keys, or its values, through the steps of a trace: what was written, and what the cache held."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bisect_hooks.core.formats import widen
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Rows, Site

MOST_JOINED = 64  # steps: it bounds the scores that are held at a time
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class History:
    length: int  # positions in the sequence
    written: Sequence[Rows] = field(default_factory=tuple)  # pieces, by step
    cached: Sequence[Rows] = field(default_factory=tuple)  # pieces, by step: only entries that changed

    @classmethod
    def read(cls, trace: Trace, request: int, sequence: int, layer: int, written: str, cache: str) -> History:
        asked = trace.request(request)

        def pieces(tensor: str) -> list[Rows]:
            steps = trace.steps(request, sequence, layer, tensor)
            found = (trace.pieces(Site(request, sequence, step, layer, tensor)) for step in steps)
            return [piece for step in found for piece in sorted(step, key=lambda piece: -piece.rank)]

        history = cls(len(asked.sequences[sequence]) + asked.steps, pieces(written), pieces(cache))
        trace.require_room(cache, history.length * history.width)
        return history

    @property
    def width(self) -> int:
        return next((piece.whole_width for piece in (*self.written, *self.cached)), 0)

    def steps(self) -> list[int]:
        return sorted({piece.site.step for piece in (*self.written, *self.cached)})

    def cached_at(self, step: int) -> Sequence[Rows]:
        return self._cached_by_step.get(step, ())

    def written_at(self, step: int) -> Sequence[Rows]:
        return self._written_by_step.get(step, ())

    @cached_property
    def _written_by_step(self) -> dict[int, list[Rows]]:
        return _by_step(self.written)

    @cached_property
    def _cached_by_step(self) -> dict[int, list[Rows]]:
        return _by_step(self.cached)

    def blank(self, width: int | None = None) -> np.ndarray:
        """[position, channel], NaN until something is known."""
        return np.full((self.length, width or self.width), np.nan, np.float32)

    def write(self, state: np.ndarray, step: int) -> np.ndarray:
        """Put in what the step wrote. Returns the positions."""
        return _apply(state, self.written_at(step))

    def read_back(self, state: np.ndarray, step: int) -> np.ndarray:
        """Put in what the cache held after the step. Returns the positions that differed from what was known."""
        return _apply(state, self.cached_at(step))

    def at(self, step: int) -> np.ndarray:
        """The last known value of every position, after `step`."""
        state = self.blank()
        for earlier in [earlier for earlier in self.steps() if earlier <= step]:
            self.write(state, earlier)
            self.read_back(state, earlier)
        return state

    def contexts(
        self,
        steps: np.ndarray,
        positions: np.ndarray,
        own: np.ndarray,
        fresh: bool = True,
        joined: Container[int] = (),
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of `steps` [row], its rows and what they attend to, valid until the next is asked for.

        `own` [row, channel] stands in where the trace has nothing. The rows of a step in `joined` come with
        those of the next: see `joinable_steps`.
        """
        state, by_step, waiting = self.blank(own.shape[1]), _rows_by_step(steps), []
        for step in sorted({*self.steps(), *by_step}):
            rows = by_step.get(step, _NONE)
            state[positions[rows]] = own[rows]
            self.write(state, step)
            changed = self.read_back(state, step)
            waiting.append(rows)
            if len(rows) and step not in joined:
                if fresh and len(changed):
                    self.write(state, step)
                yield np.concatenate(waiting), state
                waiting = []
                if fresh:
                    self.read_back(state, step)


def joinable_steps(histories: Sequence[History], steps: np.ndarray, positions: np.ndarray) -> set[int]:
    """The steps whose rows may attend together with the next step's, under a causal mask.

    That is so where both steps only add their own position to caches that hold just what was written.
    """
    newest = {}
    for step, rows in _rows_by_step(steps).items():
        own = positions[rows].tolist()
        if len(own) == 1 and all(
            all(piece.positions.tolist() == own for piece in history.written_at(step))
            and not any(len(piece.positions) for piece in history.cached_at(step))
            for history in histories
        ):
            newest[step] = own[0]
    return {step for step in newest if newest.get(step + 1, -1) > newest[step] and step % MOST_JOINED}


def _rows_by_step(steps: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(steps, kind="stable")
    found, starts = np.unique(steps[order], return_index=True)
    ends = [*starts[1:].tolist(), len(order)]
    return {step: order[start:end] for step, start, end in zip(found.tolist(), starts.tolist(), ends)}


def _by_step(pieces: Sequence[Rows]) -> dict[int, list[Rows]]:
    found: dict[int, list[Rows]] = {}
    for piece in pieces:
        found.setdefault(piece.site.step, []).append(piece)
    return found


def _apply(state: np.ndarray, pieces: Sequence[Rows]) -> np.ndarray:
    touched = []
    for piece in pieces:
        if len(piece.positions) and piece.whole_width == state.shape[1]:
            state[piece.positions, piece.channels] = widen(piece.values)
            touched.append(piece.positions)
    positions = touched[0] if len(touched) == 1 else np.concatenate([_NONE, *touched])
    return np.unique(positions) if len(positions) > 1 else positions
