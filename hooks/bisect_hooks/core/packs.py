"""A pack is one tensor's pieces of consecutive steps, kept as a few arrays.

A decode step makes one row of each tensor. An entry in a file's header costs far more than such a row, so in a long
generation the headers would take most of the time and memory.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass

import numpy as np

from bisect_hooks.core.types import Rows, Site

FIRST_PACKED_STEP = 32  # in a trace that the user keeps: that of a shorter generation stays in format 1


def can_be_packed(rows: Rows) -> bool:
    return not rows.sketch and (rows.held is None or is_range(rows.held))


def is_range(positions: np.ndarray) -> bool:
    return len(positions) > 0 and bool((positions[1:] - positions[:-1] == 1).all())


class OpenPack:
    """A pack that is being written."""

    def __init__(self, first: Rows) -> None:
        self.first = first
        self._values = bytearray()
        self._positions, self._counts, self._held = array("i"), array("i"), array("i")

    def continues_with(self, rows: Rows) -> bool:
        first = self.first
        return (
            rows.site.step == first.site.step + len(self._counts)
            and rows.values.shape[1] == first.values.shape[1]
            and rows.values.dtype == first.values.dtype
            and rows.format == first.format
            and rows.shard == first.shard
            and (rows.held is None) == (first.held is None)
        )

    def add(self, rows: Rows) -> None:
        self._values += rows.values.tobytes()
        self._positions.extend(rows.positions.tolist())
        self._counts.append(len(rows.positions))
        if rows.held is not None:
            self._held.extend((int(rows.held[0]), int(rows.held[-1]) + 1))

    def arrays(self) -> dict[str, np.ndarray]:
        """By role."""
        like = self.first.values
        arrays: dict[str, np.ndarray] = {
            "values": np.frombuffer(self._values, like.dtype).reshape(len(self._positions), like.shape[1]),
            "positions": np.array(self._positions, np.int32),
            "counts": np.array(self._counts, np.int32),
        }
        if self._held:
            arrays["held"] = np.array(self._held, np.int32).reshape(-1, 2)
        return arrays


@dataclass(frozen=True)
class Pack:
    """A pack that has been read."""

    rows: Rows  # of all its steps, at the site of the first
    starts: np.ndarray  # [step + 1]: where each step's rows begin
    held: np.ndarray | None  # [step, 2]: the first position that the cache held, and one past the last
    counting: np.ndarray  # 0, 1, 2, ... up to the sequence's length. Each step's `held` is a view of it

    @classmethod
    def checked(cls, rows: Rows, counts: np.ndarray, held: np.ndarray | None, counting: np.ndarray) -> Pack:
        if counts.dtype != np.int32 or counts.min() < 0 or counts.sum(dtype=np.int64) != len(rows.positions):
            raise ValueError
        if held is not None:
            if held.dtype != np.int32 or held.shape != (len(counts), 2):
                raise ValueError
            if held.min() < 0 or held.max() > len(counting) or (held[:, 0] > held[:, 1]).any():
                raise ValueError
        return cls(rows, np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]), held, counting)

    @property
    def has_one_row_a_step(self) -> bool:
        return bool((np.diff(self.starts) == 1).all())

    def piece(self, site: Site) -> Rows:
        rows, index = self.rows, site.step - self.rows.site.step
        own = slice(*self.starts[index : index + 2].tolist())
        held = None if self.held is None else self.counting[slice(*self.held[index].tolist())]
        return Rows(site, rows.positions[own], rows.values[own], rows.format, False, rows.shard, held)
