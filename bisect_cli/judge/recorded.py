"""One sequence of a trace, as the arrays that the judge takes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.outputs import Choices
from bisect_cli.judge.results import Blame
from bisect_cli.judge.rows import Table, align
from bisect_cli.judge.tables import read_table, table_in_blocks
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.history import History
from bisect_hooks.core.names import BY_POSITION, CACHE_OF
from bisect_hooks.core.row_blocks import take_rows
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Site, Tokens
from bisect_hooks.decoder.referee import Given, Grid


@dataclass(frozen=True)
class Line:
    """One of the user's requests, and where it is among the engine's."""

    number: int
    request: int
    sequence: int
    prompt: Tokens
    batch: str | None = None
    series: str | None = None


@dataclass(frozen=True)
class Recorded:
    trace: Trace
    line: Line
    steps: int  # only so many: after them the sides were fed different tokens
    vocab: int | None = None  # only so many logits, where the other side has fewer

    @property
    def description(self) -> Description:
        return self.trace.manifest.description

    @property
    def tokens(self) -> np.ndarray:
        return np.array(self.line.prompt + self.trace.fed(self.line.request, self.line.sequence))

    def site(self, step: int, layer: int | None, tensor: str) -> Site:
        return Site(self.line.request, self.line.sequence, step, layer, tensor)

    def tensors(self, layer: int | None) -> list[str]:
        return self.trace.tensors(self.line.request, self.line.sequence, layer)

    def table(self, layer: int | None, tensor: str) -> Table | None:
        if tensor in BY_POSITION and layer is not None:
            return self._cache_table(layer, tensor)
        if (layer, tensor) == (None, "logits"):
            return table_in_blocks(self.trace, self.site(0, layer, tensor), self.steps, self.vocab)
        return read_table(self.trace, self.site(0, layer, tensor), self.steps)

    def history(self, layer: int, cache: str) -> History:
        written = next((name for name in self.trace.manifest.watch.whole if CACHE_OF.get(name) == cache), "")
        whole = History.read(self.trace, self.line.request, self.line.sequence, layer, written, cache)
        kept = (
            [rows for rows in part if rows.site.step < self.steps] for part in (whole.written, whole.cached)
        )
        return History(whole.length, *kept)

    @functools.cached_property
    def grid(self) -> Grid:
        """The rows of which the input or output of some layer was recorded."""
        keys = [np.zeros(0, np.int64)]
        for layer, tensor in ((None, "embed"), *((layer, "out") for layer in self.trace.layers())):
            for steps, found in self.trace.read_steps(self.site(0, layer, tensor), self.steps):
                keys.append((steps.astype(np.int64) << 32) + found.positions)
        rows = np.unique(np.concatenate(keys))
        return Grid(rows >> 32, rows & 0xFFFFFFFF, len(self.line.prompt))

    def given(self, layer: int | None, tensor: str, grid: Grid) -> Given | None:
        table = self.table(layer, tensor)
        if table is None:
            return None
        rows = align(grid.steps, grid.positions, table.steps, table.positions, exact=True)
        return Given(take_rows(table.values, rows), rows >= 0, table.format) if (rows >= 0).any() else None

    @functools.cached_property
    def choices(self) -> Choices:
        table = self.table(None, "logits")
        logits = _RowsByStep(table) if table else {}
        place = self.line.request, self.line.sequence
        output, fed = self.trace.output(*place), self.trace.fed(*place)
        return Choices(output, logits, self.description.stop_ids, fed, table.format if table else "float32")

    def _cache_table(self, layer: int, cache: str) -> Table | None:
        """Each entry as it was first read. What happens to it later is for the exact check to find."""
        history = self.history(layer, cache)
        state, seen, parts = history.blank(), np.zeros(history.length, bool), []
        for step in history.steps():
            history.write(state, step)
            history.read_back(state, step)
            for rows in history.cached_at(step):
                held = rows.positions if rows.held is None else rows.held
                new = held[~seen[held]]
                seen[new] = True
                parts.append((np.full(len(new), step), new, state[new]))
        if not seen.any():
            return None
        steps, positions, values = (np.concatenate(column) for column in zip(*parts))
        return Table(steps, positions, values, coarsest(rows.format for rows in history.cached))


class _RowsByStep(Mapping[int, np.ndarray]):
    """Each step's last row, taken from the table only when it is asked for."""

    def __init__(self, table: Table) -> None:
        self._values = table.values
        self._rows = {step: row for row, step in enumerate(table.steps.tolist())}

    def __getitem__(self, step: int) -> np.ndarray:
        return self._values[self._rows[step]]

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


@dataclass(frozen=True)
class Pair:
    """One request on both sides."""

    a: Recorded
    b: Recorded

    def of(self, side: Blame | None) -> Recorded:
        """B stands for both sides, and for neither."""
        return self.a if side == "a" else self.b


def stage_of(tensor: str, in_order: Sequence[str]) -> str:
    """For a tensor outside the layers: `embed` before them, `final_norm` after them, or `logits`."""
    before = in_order[: in_order.index("embed") + 1] if "embed" in in_order else []
    return "logits" if tensor == "logits" else "embed" if tensor in before else "final_norm"
