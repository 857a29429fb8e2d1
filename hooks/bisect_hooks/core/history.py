"""One layer's keys, or its values, through the steps of a trace: what was written, and what the cache held."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bisect_hooks.core.formats import widen
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Rows, Site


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
            return [piece for step in found for piece in sorted(step, key=_highest_rank_first)]

        history = cls(len(asked.sequences[sequence]) + asked.steps, pieces(written), pieces(cache))
        trace.require_room(cache, history.length * history.width)
        return history

    @property
    def width(self) -> int:
        return next((_width(piece) for piece in (*self.written, *self.cached)), 0)

    def steps(self) -> list[int]:
        return sorted({piece.site.step for piece in (*self.written, *self.cached)})

    def blank(self, width: int | None = None) -> np.ndarray:
        """[position, channel], NaN until something is known."""
        return np.full((self.length, width or self.width), np.nan, np.float32)

    def write(self, state: np.ndarray, step: int) -> np.ndarray:
        """Put in what the step wrote. Returns the positions."""
        return _apply(state, self.written, step)

    def read_back(self, state: np.ndarray, step: int) -> np.ndarray:
        """Put in what the cache held after the step. Returns the positions that differed from what was known."""
        return _apply(state, self.cached, step)

    def at(self, step: int) -> np.ndarray:
        """The last known value of every position, after `step`."""
        state = self.blank()
        for earlier in [earlier for earlier in self.steps() if earlier <= step]:
            self.write(state, earlier)
            self.read_back(state, earlier)
        return state

    def contexts(
        self, steps: np.ndarray, positions: np.ndarray, own: np.ndarray, fresh: bool = True
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of `steps` [row], its rows and what they attend to, valid until the next is asked for.

        `own` [row, channel] stands in where the trace has nothing.
        """
        state = self.blank(own.shape[1])
        for step in sorted({*self.steps(), *steps.tolist()}):
            rows = np.flatnonzero(steps == step)
            state[positions[rows]] = own[rows]
            self.write(state, step)
            self.read_back(state, step)
            if len(rows):
                if fresh:
                    self.write(state, step)
                yield rows, state
                if fresh:
                    self.read_back(state, step)


def _highest_rank_first(piece: Rows) -> int:
    return -piece.shard.rank if piece.shard else 0


def _width(piece: Rows) -> int:
    return piece.shard.width if piece.shard else piece.values.shape[1]


def _apply(state: np.ndarray, pieces: Sequence[Rows], step: int) -> np.ndarray:
    touched = np.zeros(len(state), bool)
    for piece in pieces:
        if piece.site.step == step and _width(piece) == state.shape[1]:
            start = piece.shard.start if piece.shard else 0
            state[piece.positions, start : start + piece.values.shape[1]] = widen(piece.values)
            touched[piece.positions] = True
    return np.flatnonzero(touched)
