"""The one mechanism: an engine passes every named tensor to a tap, which may keep it or replace its rows."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

from bisect_hooks.core.formats import STORED, widen
from bisect_hooks.core.kept_logits import KeptLogits
from bisect_hooks.core.names import BY_POSITION, CACHE_OF, TOWER, label, unlabel
from bisect_hooks.core.renaming import Renaming
from bisect_hooks.core.sketch import projection
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Request, Rows, Shard, Site, Watch


class Arrays:
    """How to reach an engine's arrays. This one suits numpy; a subclass keeps the work on its device."""

    def take(self, values: Any, rows: np.ndarray | None) -> np.ndarray:
        """Some rows (None: all) on the host, as float32, float16 or bfloat16 bits. May be a view."""
        values = np.asarray(values)
        if values.dtype not in STORED:
            values = values.view(np.uint16) if values.dtype.name == "bfloat16" else values.astype(np.float32)
        return values if rows is None else values[rows]

    def project(self, values: Any, matrix: np.ndarray) -> np.ndarray:
        """`values @ matrix` in float32, on the host."""
        # Not through BLAS, whose threads would then spin beside the engine's own and double its time.
        with np.errstate(all="ignore"):
            return np.einsum("rc,sc->rs", widen(self.take(values, None)), np.ascontiguousarray(matrix.T))


HOST = Arrays()


class Tap(Protocol):
    replaces: bool  # whether a call may return rows

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> Rows | None:
        """Offer one sequence's `values` [row, channel], without padding, at `positions` [row].

        `format` is needed only when the tensor was made in a narrower format than its array's type. A site may
        be offered in several pieces (chunks of a prefill, shards). For `k_cache` and `v_cache`, offer all that
        the cache holds, once, after the step. A patchable engine goes on with the rows returned, whose
        positions are among those offered, in place of its own.
        """


class Recorder:
    """The tap that writes what a Watch asks for."""

    replaces = False

    def __init__(self, writer: TraceWriter, requests: Sequence[Request], watch: Watch) -> None:
        self._writer, self._watch = writer, watch
        self._requests = {request.index: request for request in requests}
        self._chosen = None if watch.positions is None else np.sort(np.array(watch.positions, np.int64))
        # A checksum for each position of each cache, so that only the entries that changed are stored.
        self._checksums: dict[tuple[object, ...], np.ndarray] = {}
        self.logits = KeptLogits(writer.folder)

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> Rows | None:
        request = self._requests[site.request]
        if site.step >= request.steps or not self._watch.wants(site.layer, site.tensor):
            return None
        positions = np.array(positions, np.int64)
        last = len(request.sequences[site.sequence]) - 1
        if site.tensor in self._watch.sketch and site.step == 0 and len(positions):
            sketch = np.array(arrays.project(values, projection(values.shape[1])), np.float32)
            self._writer.add(Rows(site, positions, sketch, sketch=True, shard=shard))

        keep = self._rows_to_keep(site, positions, last)
        if keep is not None and not len(keep):
            return None
        host, held = arrays.take(values, keep), None
        positions = positions if keep is None else positions[keep]
        if site.tensor in BY_POSITION:
            changed = self._changed(site, site.tensor, shard, positions, host)
            held, positions, host = positions, positions[changed], host[changed]
        else:
            host = host.copy() if keep is None else host
            if site.tensor in CACHE_OF and site.tensor in self._watch.whole:
                self._changed(site, CACHE_OF[site.tensor], shard, positions, host)
        if site.tensor == "logits" and site.layer is None and shard is None:
            self.logits.put(site[:3], host[-1])
        format = format or STORED[host.dtype]
        self._writer.add(Rows(site, positions, host, format, shard=shard, held=held))
        return None

    def _rows_to_keep(self, site: Site, positions: np.ndarray, last: int) -> np.ndarray | None:
        if site.layer is None and site.tensor == "logits":
            return np.flatnonzero(positions == last + site.step)
        if site.tensor.startswith(TOWER):
            return None
        if self._chosen is None or site.tensor in BY_POSITION or site.tensor in self._watch.whole:
            return None
        if len(positions) == 1 and positions[0] >= last:
            return None
        chosen = self._chosen.searchsorted(positions, "right") > self._chosen.searchsorted(positions)
        return np.flatnonzero(chosen | (positions >= last))

    def _changed(
        self, site: Site, cache: str, shard: Shard | None, positions: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        key = (site.request, site.sequence, site.layer, cache, shard)
        if key not in self._checksums:
            request = self._requests[site.request]
            length = len(request.sequences[site.sequence]) + request.steps
            self._checksums[key] = np.zeros(length, np.uint64)
        known, now = self._checksums[key], _checksums(values)
        changed = np.flatnonzero(known[positions] != now)
        known[positions] = now
        return changed


@functools.lru_cache(maxsize=16)
def _multipliers(width: int) -> np.ndarray:
    return np.frombuffer(np.random.RandomState(0).bytes(8 * width), np.uint64) | np.uint64(1)


def _checksums(values: np.ndarray) -> np.ndarray:
    """64 bits for each row. The words are at most 32 bits wide, so two flipped signs cannot cancel."""
    whole_words = values.shape[1] * values.itemsize % 4 == 0
    words: Any = np.ascontiguousarray(values).view(np.uint32 if whole_words else np.uint16)
    return np.einsum("rw,w->r", words, _multipliers(words.shape[1]), dtype=np.uint64) + np.uint64(1)


def read_through_alias(trace: Trace, site: Site) -> Rows | None:
    """A site's rows, or those of the tensor that was the very same array."""
    rows, alias = trace.read(site), trace.manifest.description.aliases.get(label(site.layer, site.tensor))
    if rows is not None or alias is None:
        return rows
    layer, tensor = unlabel(alias)
    return trace.read(site._replace(layer=layer, tensor=tensor))


class Swap:
    """The tap that records an engine's own value, and lets it go on from another trace's.

    That heals a fault, or carries one into a healthy model.
    """

    replaces = True

    def __init__(
        self, recorder: Tap, given: Trace, labels: Collection[str] | None = None, own: Renaming | None = None
    ) -> None:
        """`own` translates the engine's names into those of `given` and `labels`."""
        self._recorder, self._given, self._labels = recorder, given, labels
        self._own = own or Renaming()

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> Rows | None:
        self._recorder(site, positions, values, format, arrays, shard)
        site = self._own.site(site)
        if site.tensor in (*BY_POSITION, "logits") or shard is not None:
            return None
        if self._labels is not None and label(site.layer, site.tensor) not in self._labels:
            return None
        # A row that this engine recomputes takes the latest value that the other gave that position.
        wanted, found = np.asarray(positions), []
        for step in range(site.step, -1, -1):
            if not len(wanted):
                break
            rows = read_through_alias(self._given, site._replace(step=step))
            if rows is not None and rows.values.shape[1] == values.shape[1]:
                usable = np.isin(rows.positions, wanted)
                found.append((rows.positions[usable], rows.values[usable]))
                wanted = np.setdiff1d(wanted, rows.positions)
        if not any(len(places) for places, _ in found):
            return None
        places, given = (np.concatenate(part) for part in zip(*found))
        order = np.argsort(places)
        return Rows(site, places[order], given[order])
