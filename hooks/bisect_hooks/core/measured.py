"""What the reference makes of one of a side's tensors, and how that is kept in a trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.types import Rows, Site


@dataclass(frozen=True)
class Measured:
    steps: np.ndarray  # [row]
    positions: np.ndarray  # [row]
    expected: np.ndarray  # [row, channel]: the reference's, from the side's own inputs
    actual: np.ndarray  # [row, channel]: the side's
    scale: np.ndarray  # [row]: what an error is relative to
    allowances: np.ndarray  # [row]
    format: str


@dataclass(frozen=True)
class Reproduction:
    """A change to the reference that gave the side's values."""

    kind: str
    claim: str  # a sentence without its subject, the side, and without its full stop
    advice: str
    left: float | None  # the error that remains; None where the side's values are not finite
    state: str | None = None  # the state that was changed, which is then the culprit
    module: str | None = None  # likewise, a child of the blamed module


@dataclass(frozen=True)
class Explanation:
    request: int
    sequence: int
    step: int  # the first that fails
    layer: int | None
    tensor: str
    causes: tuple[Reproduction, ...]


@dataclass(frozen=True)
class TowerPoint:
    """A point of a tower that was measured. They are listed in order of execution."""

    request: int
    sequence: int
    name: str
    module: str  # whose own code makes it
    layer: int | None  # within that module's stack
    unit: str | None  # the path of its layer, or of the outermost module round it that holds no layers
    sampled: bool  # the side kept only some of its rows
    span: tuple[str, ...] = ()  # the towers that make it, where the side shows no point of theirs


@dataclass(frozen=True)
class ReplayFacts:
    """What a replay found out besides its rows. It stands in the place of its manifest's settings."""

    stepwise: bool
    foreign: bool  # the side is another library or release than the reference
    failed: bool  # some row is over its allowance
    conventions: tuple[str, ...]
    explanations: tuple[Explanation, ...]
    tower_points: tuple[TowerPoint, ...] = ()

    def with_towers(self, points: Sequence[TowerPoint], explanations: Sequence[Explanation]) -> ReplayFacts:
        return replace(
            self, tower_points=(*self.tower_points, *points), explanations=(*self.explanations, *explanations)
        )


def errors_site(site: Site) -> Site:
    return site._replace(tensor=f"{site.tensor}:errors")


def to_tower_rows(site: Site, positions: np.ndarray, errors: np.ndarray, allowances: np.ndarray) -> Rows:
    """A tower's values are many, so only those of a point that fails are written, by `to_rows`."""
    with np.errstate(over="ignore"):
        return Rows(errors_site(site), positions, np.column_stack([errors, allowances]).astype(np.float32))


def to_rows(site: Site, measured: Measured) -> Rows:
    """One piece for a whole pass: each row is its step, scale and allowance, then both versions of its values."""
    columns = [measured.steps, measured.scale, measured.allowances, measured.expected, measured.actual]
    with np.errstate(over="ignore"):
        values = np.column_stack([column.astype(np.float32, copy=False) for column in columns])
    return Rows(site, measured.positions, values, measured.format)


def from_rows(pieces: Sequence[Rows]) -> Measured:
    """Pieces may differ in width, as a choice among all positions so far does. Zeros then fill the narrower."""
    widths = [(piece.values.shape[1] - 3) // 2 for piece in pieces]

    def joined(half: int) -> np.ndarray:
        parts = [piece.values[:, 3 + half * width :][:, :width] for piece, width in zip(pieces, widths)]
        if len(set(widths)) > 1:
            parts = [np.pad(part, ((0, 0), (0, max(widths) - part.shape[1]))) for part in parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    steps, scale, allowances = np.concatenate([piece.values[:, :3] for piece in pieces]).astype(np.float64).T
    positions = np.concatenate([piece.positions for piece in pieces])
    format = coarsest(piece.format for piece in pieces)
    return Measured(steps.astype(np.int64), positions, joined(0), joined(1), scale, allowances, format)
