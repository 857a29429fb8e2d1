"""The decoder as a referee: each operation again, in float32, from a side's own recorded inputs.

It runs on numpy. A replay is a few rows of ever-changing shapes, which JAX would compile one by one, and this way
it never touches a device that a side needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bisect_hooks.core.formats import round_input, widen
from bisect_hooks.core.history import History, joinable_steps
from bisect_hooks.core.mapping import release
from bisect_hooks.core.products import weight_product
from bisect_hooks.core.row_blocks import in_blocks
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Weight
from bisect_hooks.decoder import model, rope

_BLOCK = 1 << 23  # values of a weight, or scores, held in float32 at a time


@dataclass(frozen=True)
class Exact:
    """Float32 on numpy, except where a kernel is known to round its input."""

    input_formats: Mapping[str, str] = field(default_factory=dict)
    input_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    xp: Any = np

    def wide(self, x: np.ndarray) -> np.ndarray:
        return widen(x)

    def store(self, name: str, x: np.ndarray) -> np.ndarray:
        return widen(x)

    def inside(self, name: str, x: np.ndarray) -> np.ndarray:
        return widen(x)

    def project(self, name: str, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        x = round_input(x, self.input_formats.get(name), self.input_ranges.get(name))
        return weight_product(x, weight, (), lambda: _product(x, weight))

    def erf(self, x: np.ndarray) -> np.ndarray:
        from scipy.special import erf  # slow to import, and few models need it

        return erf(x)


EXACT = Exact()


def _product(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    step, products = max(_BLOCK // weight[..., 0, :].size, 1), []
    for start in range(0, weight.shape[-2], step):
        block = weight[..., start : start + step, :]
        products.append(x @ widen(block).swapaxes(-1, -2))
        release(block)
    return np.concatenate(products, axis=-1)


@dataclass(frozen=True)
class Grid:
    """The rows of one sequence that are replayed, by step and then position."""

    steps: np.ndarray  # [row]
    positions: np.ndarray  # [row]
    prompt_length: int

    @property
    def lengths(self) -> np.ndarray:
        return self.prompt_length + self.steps


@dataclass(frozen=True)
class Given:
    """A side's value of one tensor on a Grid."""

    values: np.ndarray  # [row, channel]
    present: np.ndarray  # [row]
    format: str = "float32"


@dataclass
class Replay:
    """A row that cannot be recomputed, for want of its keys or of a finite input, is NaN."""

    given: Mapping[str, Given]
    own: dict[str, np.ndarray] = field(default_factory=dict)  # what the referee makes of the side's inputs
    flowed: dict[str, np.ndarray] = field(default_factory=dict)  # what it went on from: the side's, if any
    # [row]: how far `attn` moves when every score moves by its own size.
    sensitivity: np.ndarray | None = None

    def tap(self, name: str, x: np.ndarray) -> np.ndarray:
        self.own[name] = x
        given = self.given.get(name)
        if given is not None and given.values.shape == x.shape:
            x = given.values if given.present.all() else np.where(given.present[:, None], given.values, x)
        self.flowed[name] = x
        return x


@dataclass(frozen=True)
class DecoderLayer:
    """One layer's weights, or those outside the layers, on one sequence's Grid."""

    spec: Spec
    weights: Mapping[str, Weight]
    grid: Grid

    def embed(self, tokens: np.ndarray, given: Mapping[str, Given]) -> Replay:
        replay, positions = Replay(given), self.grid.positions
        replay.tap(
            "embed", model.embed(self._math(), self.spec, self._values(), tokens[positions], positions)
        )
        return replay

    def replay(
        self,
        layer: int,
        x: np.ndarray,
        given: Mapping[str, Given],
        keys: History,
        values: History,
        fresh: bool = True,
    ) -> Replay:
        """With `fresh`, a step attends to its own keys and values as made, else as the cache stored them."""
        replay, grid, kind = Replay(given), self.grid, self.spec.layers[layer]

        def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
            joined = joinable_steps((keys, values), grid.steps, grid.positions)
            contexts = zip(
                keys.contexts(grid.steps, grid.positions, k, fresh, joined),
                values.contexts(grid.steps, grid.positions, v, fresh, joined),
            )
            out, replay.sensitivity = attend_rows(self.spec, kind.window, grid, q, contexts)
            return out

        turn = kind.rope and rope.rotation(kind.rope, rope.angles(kind.rope, grid.positions, grid.lengths))
        with np.errstate(all="ignore"):
            replay.flowed["in"] = x
            model.layer(self._math(), self.spec, layer, self._values(), x, turn, attend, replay.tap)
        return replay

    def final_norm(self, x: np.ndarray, given: Mapping[str, Given]) -> Replay:
        replay = Replay(given, flowed={"in": x})
        with np.errstate(all="ignore"):
            replay.tap("final_norm", model.norm(self._math(), self.spec, self._values(), "final_norm", x))
        return replay

    def logits(self, x: np.ndarray, given: Mapping[str, Given]) -> Replay:
        def of_rows(rows: slice) -> np.ndarray:
            with np.errstate(all="ignore"):
                return model.logits(self._math(), self.spec, self._values(), x[rows])

        replay = Replay(given, flowed={"in": x})
        replay.tap("logits", in_blocks(len(x), of_rows))
        return replay

    def _math(self) -> Exact:
        return Exact(
            {name: weight.input_format for name, weight in self.weights.items() if weight.input_format},
            {name: weight.input_range for name, weight in self.weights.items() if weight.input_range},
        )

    def _values(self) -> dict[str, np.ndarray]:
        return {name: weight.values for name, weight in self.weights.items()}


Context = tuple[np.ndarray, np.ndarray]  # some rows, and their keys or values [position, channel]


def attend_rows(
    spec: Spec, window: int | None, grid: Grid, q: np.ndarray, contexts: Iterator[tuple[Context, Context]]
) -> tuple[np.ndarray, np.ndarray]:
    """`attn` [row, channel], and its sensitivity to rounded scores [row]."""
    out, sensitivity = np.full(q.shape, np.nan, np.float32), np.zeros(len(q), np.float32)
    for (rows, keys), (_, values) in contexts:
        block = max(_BLOCK // (spec.heads * len(keys)), 1)
        for start in range(0, len(rows), block):
            some = rows[start : start + block]
            positions = grid.positions[some]
            first, end = max(positions.min() - (window or len(keys)) + 1, 0), positions.max() + 1
            mask = model.visible(window, positions, np.arange(first, end))
            out[some], sensitivity[some] = _attend(spec, q[some], keys[first:end], values[first:end], mask)
    return out, sensitivity


def _attend(spec: Spec, q: np.ndarray, keys: np.ndarray, values: np.ndarray, mask: np.ndarray) -> Context:
    # An unknown value must spoil only the rows that see it, and zero times NaN is NaN.
    unknown = ~np.isfinite(values.sum(-1))
    if unknown.any():
        values = np.where(unknown[:, None], 0, values)
    scores = model.scores(EXACT, spec, q, keys)
    weights = model.attention_weights(EXACT, scores, mask)
    out = model.mix(EXACT, spec, weights, values)

    # The root of the sum, over heads and keys, of (weight * score * |value - out|) squared.
    pulls = np.square(weights * np.where(mask, scores, 0))
    by_head = model.by_head(spec, values)
    lengths = np.einsum("khd,khd->hk", by_head, by_head)
    totals = np.moveaxis(pulls.sum(-1), -1, 0).reshape(len(q), -1)
    of_values = (pulls @ lengths[:, None, :, None]).sum((0, 1, 3))
    of_both = (model.mix(EXACT, spec, pulls, values) * out).sum(-1)
    of_out = (totals * np.square(model.by_head(spec, out)).sum(-1)).sum(-1)
    squares = of_values - 2 * of_both + of_out
    out[(mask & unknown).any(-1)] = np.nan
    return out, np.sqrt(np.maximum(squares, 0))
