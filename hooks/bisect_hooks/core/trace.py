"""Reads a trace lazily, by Site. A trace may come from a stranger: it is data, and all of it is checked."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter
from pathlib import Path

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import STORED, coarsest, is_format, widen
from bisect_hooks.core.manifest import (
    FORMAT,
    VERSION,
    VERSION_WITH_PACKS,
    Manifest,
    array_key,
    manifest_name,
    parse_key,
)
from bisect_hooks.core.names import TOWER, in_order
from bisect_hooks.core.packs import Pack
from bisect_hooks.core.renaming import Renaming
from bisect_hooks.core.sense import MAX_LAYERS, MAX_RANKS, MAX_WIDTH, check_manifest
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.core.trace_index import Index, Piece
from bisect_hooks.core.types import Output, Request, Rows, Shard, Site, Tokens
from bisect_hooks.core.wire import from_json

MAX_MANIFEST_BYTES = 256 << 20
# What one tensor may unfold to in memory. In a true trace, the rows that fill such an array are in its files.
FREE_VALUES, VALUES_PER_BYTE = 1 << 22, 16
_MISFITS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def is_trace(path: Path) -> bool:
    """Whether it looks like one, whole or not. That is too little to delete it for: see `capture.destination`."""
    return path.is_dir() and (any(path.glob("manifest*.json")) or any(path.glob("rank-*.safetensors")))


class Trace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = self._read_manifest(0)
        self._requests = {request.index: n for n, request in enumerate(self.manifest.requests)}
        self._files: list[TensorFile] = []
        self._values, self._sketches = Index(), Index()
        self._order = itertools.count()
        self._counting = np.arange(0)
        self.manifests = [self.manifest, *map(self._read_manifest, range(1, self.manifest.ranks))]  # by rank
        self._held: Counter[Site] = Counter()  # positions that a cache's `held` may list, over all steps
        parts = [(name, rank) for rank, manifest in enumerate(self.manifests) for name in manifest.parts]
        if len({self._inside(name).resolve() for name, _ in parts}) < len(parts):
            raise self._damaged("it lists a part twice")
        for name, rank in parts:
            self._index(name, rank)
        self._room = FREE_VALUES + VALUES_PER_BYTE * sum(file.size for file in self._files)
        for site, count in self._held.items():
            self.require_room(site.tensor, count)

    def rename(self, renaming: Renaming) -> Trace:
        """Read it under other names from now on. Its files stay as they are."""
        if renaming == Renaming():
            return self
        self.manifests = [renaming.manifest(manifest) for manifest in self.manifests]
        self.manifest = self.manifests[0]
        self._values, self._sketches = _renamed(self._values, renaming), _renamed(self._sketches, renaming)
        return self

    def require_room(self, tensor: str, values: int) -> None:
        """Before making an array whose size the trace only claims."""
        if values > self._room:
            raise self._damaged(
                f"its {tensor[:80]} would take {values:,} values, far more than its files hold"
            )

    def request(self, index: int) -> Request:
        return self.manifest.requests[self._requests[index]]

    def output(self, request: int, sequence: int) -> Output:
        return self.manifest.outputs[self._requests[request]][sequence]

    def fed(self, request: int, sequence: int) -> Tokens:
        """The tokens that followed the prompt: the forced ones, else the engine's own."""
        forced = self.request(request).forced
        return forced[sequence] if forced else self.output(request, sequence).tokens

    def sites(self, sketch: bool = False) -> list[Site]:
        """All but the points of towers."""
        found = (
            site._replace(step=step)
            for site, piece in (self._sketches if sketch else self._values)
            if not site.tensor.startswith(TOWER)
            for step in piece.steps
        )
        return list(dict.fromkeys(found))

    def names(self) -> set[tuple[int | None, str]]:
        """The layer and the tensor of each of `sites`."""
        return {
            (layer, tensor)
            for (_, _, layer), tensors in self._values.places.items()
            for tensor in tensors
            if not tensor.startswith(TOWER)
        }

    def points(self, request: int, sequence: int) -> list[str]:
        """The points of towers, in order of execution."""
        return [
            name for name in self._values.places.get((request, sequence, None), ()) if name.startswith(TOWER)
        ]

    def layers(self) -> list[int]:
        return sorted({layer for _, _, layer in self._values.places if layer is not None})

    def tensors(self, request: int, sequence: int, layer: int | None) -> list[str]:
        names = self._values.places.get((request, sequence, layer), ())
        return in_order(name for name in names if not name.startswith(TOWER))

    def steps(self, request: int, sequence: int, layer: int | None, tensor: str) -> list[int]:
        return sorted(
            {step for piece in self._values.of(request, sequence, layer, tensor) for step in piece.steps}
        )

    def pieces(self, site: Site, sketch: bool = False) -> list[Rows]:
        """A site's rows as they were written: by chunk and by rank, in their stored type."""
        return [
            self._pack(site, piece).piece(site) if piece.is_pack else self._piece(site, sketch, piece)
            for piece in (self._sketches if sketch else self._values).at(site)
        ]

    def read_steps(self, first: Site, stop: int) -> list[tuple[np.ndarray, Rows]]:
        """What `read` gives for each step from `first`'s up to `stop`, in fewer parts. Each has its steps [row]."""
        pieces = self._values.of(first.request, first.sequence, first.layer, first.tensor)
        if stop == first.step + 1:
            pieces = self._values.at(first)
        pieces = sorted(pieces, key=lambda piece: piece.steps.start)
        found, done = [], first.step
        for piece, following in zip(pieces, [*pieces[1:], None]):
            start, end = max(piece.steps.start, done), min(piece.steps.stop, stop)
            if start >= end:
                continue
            site = first._replace(step=start)
            alone = following is None or following.steps.start >= end
            pack = self._pack(site, piece) if piece.is_pack and alone else None
            if pack and pack.rows.shard is None and pack.has_one_row_a_step:
                own, rows = slice(start - piece.steps.start, end - piece.steps.start), pack.rows
                rows = Rows(site, rows.positions[own], widen(rows.values[own]), rows.format)
                found.append((np.arange(start, end), rows))
            else:
                each = filter(None, (self.read(first._replace(step=step)) for step in range(start, end)))
                found += [(np.full(len(rows.positions), rows.site.step), rows) for rows in each]
            done = end
        return found

    def read(self, site: Site, sketch: bool = False) -> Rows | None:
        """A site's rows in float32, by rising position, chunks and shards joined. The lowest rank's copy wins."""
        pieces = self.pieces(site, sketch)
        if not pieces:
            return None
        first = pieces[0]
        rising = len(first.positions) < 2 or (first.positions[1:] > first.positions[:-1]).all()
        if len(pieces) == 1 and first.shard is None and rising:
            return Rows(site, first.positions, widen(first.values), first.format, sketch, held=first.held)
        widths = {piece.whole_width for piece in pieces}
        if len(widths) > 1:
            raise self._damaged(f"the pieces of {site.tensor} differ in width")
        positions = np.unique(np.concatenate([piece.positions for piece in pieces]))
        self.require_room(site.tensor, len(positions) * max(widths))
        values = np.full((len(positions), widths.pop()), np.nan, np.float32)
        for piece in sorted(pieces, key=lambda piece: -piece.rank):
            rows = np.searchsorted(positions, piece.positions)
            values[rows, piece.channels] = widen(piece.values)
        return Rows(site, positions, values, coarsest(p.format for p in pieces), sketch, held=pieces[-1].held)

    def release(self) -> None:
        for file in self._files:
            file.release()

    def _damaged(self, why: str) -> Refusal:
        return Refusal(f"The trace {self.path} is damaged: {why}. Copy it again, whole, or record it again.")

    def _inside(self, name: str) -> Path:
        path = self.path / name
        if not name.isprintable() or len(name) > 255 or path.resolve().parent != self.path.resolve():
            raise self._damaged(f"it names {name[:80]!r}, which is outside its folder")
        if not path.is_file():
            raise self._damaged(f"{name} is missing")
        return path

    def _read_manifest(self, rank: int) -> Manifest:
        has_several_ranks = rank > 0 or any(self.path.glob("manifest-*.json"))
        if has_several_ranks and not (self.path / manifest_name(rank)).is_file():
            of = f" of {self.manifest.ranks}" if rank else ""
            raise Refusal(
                f"The trace {self.path} lacks the part of rank {rank}{of}. "
                "Copy every rank's files into this one folder."
            )
        path = self._inside(manifest_name(rank))
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise self._damaged(f"{path.name} is over the limit of {MAX_MANIFEST_BYTES >> 20} MB")
        try:
            data = json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise ValueError(f'its "format" is not "{FORMAT}"')
            if data.get("version") not in (VERSION, VERSION_WITH_PACKS):
                raise Refusal(
                    f"The trace {self.path} has format version {str(data.get('version'))[:20]}, and this "
                    f"release reads {VERSION} and {VERSION_WITH_PACKS}. Upgrade bisect-cli."
                )
            manifest = from_json(Manifest, data)
            check_manifest(manifest)
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"in {path.name}, {error}") from None
        if rank and _run_of(manifest) != _run_of(self.manifest):
            raise self._damaged(f"rank {rank} is from another run than rank 0")
        return manifest

    def _index(self, name: str, rank: int) -> None:
        file = TensorFile(self._inside(name))
        self._files.append(file)
        if file.metadata.get("launch", "") != self.manifest.launch:
            raise self._damaged(f"{name} is from another run than its manifest")
        for key in file.shapes:
            try:
                site, number, role = parse_key(key)
                request = self.request(site.request)
                counts = file.shapes.get(array_key(site, number, "counts")) if role == "values" else None
                (count,) = (1,) if counts is None else counts
                if not 0 <= site.sequence < len(request.sequences):
                    raise ValueError
                if not 0 <= site.step < site.step + count <= request.steps:
                    raise ValueError
                if not 0 <= (site.layer or 0) < MAX_LAYERS:
                    raise ValueError
            except (ValueError, KeyError):
                raise self._damaged(f"{name} holds {key[:80]!r}, which is no site of its requests") from None
            if role == "held":
                self._held[site._replace(step=0)] += len(request.sequences[site.sequence]) + request.steps
            if role in ("values", "sketch"):
                steps = range(site.step, site.step + count)
                piece = Piece(file, number, rank, site, steps, counts is not None, next(self._order))
                (self._sketches if role == "sketch" else self._values).add(site, piece)

    def _piece(self, site: Site, sketch: bool, piece: Piece) -> Rows:
        try:
            return self._load(site, sketch, piece)
        except _MISFITS:
            raise self._misfit(site) from None

    def _pack(self, site: Site, piece: Piece) -> Pack:
        if piece.pack is None:
            rows = self._piece(site._replace(step=piece.site.step), False, piece)
            counts, held = (array_key(piece.site, piece.number, role) for role in ("counts", "held"))
            request, file = self.request(site.request), piece.file
            end = len(request.sequences[site.sequence]) + request.steps
            if len(self._counting) < end:
                self._counting = np.arange(end)
            try:
                ranges = file[held] if held in file.shapes else None
                piece.pack = Pack.checked(rows, file[counts], ranges, self._counting[:end])
            except _MISFITS:
                raise self._misfit(site) from None
        return piece.pack

    def _misfit(self, site: Site) -> Refusal:
        return self._damaged(f"the arrays of {site.tensor} at step {site.step} do not fit")

    def _load(self, site: Site, sketch: bool, piece: Piece) -> Rows:
        file, key = piece.file, array_key(piece.site, piece.number, "sketch" if sketch else "values")
        values, positions = file[key], file[array_key(piece.site, piece.number, "positions")]
        request = self.request(site.request)
        end = len(request.sequences[site.sequence]) + request.steps
        if site.tensor.startswith(TOWER):  # its rows are patches or frames, of any number
            end = MAX_WIDTH
        if values.ndim != 2 or positions.shape != values.shape[:1] or positions.dtype.kind != "i":
            raise ValueError
        if not 0 < values.shape[1] <= MAX_WIDTH:
            raise ValueError
        places = positions.tolist()  # most pieces are one row, for which numpy's reductions are slow
        if places and (min(places) < 0 or max(places) >= end):
            raise ValueError
        extra = json.loads(file.metadata[key]) if key in file.metadata else {}
        format = extra.get("format", STORED[values.dtype])
        shard = from_json(Shard, extra["shard"]) if "shard" in extra else None
        if shard is None and self.manifest.ranks > 1:
            shard = Shard(piece.rank, 0, values.shape[1])
        if shard and not 0 <= shard.start <= shard.width - values.shape[1] <= values.shape[1] * MAX_RANKS:
            raise ValueError
        if not is_format(format):
            raise ValueError
        held = None
        if not piece.is_pack and (held_key := array_key(piece.site, piece.number, "held")) in file.shapes:
            mask = np.zeros(end, bool)
            runs = file[held_key].tolist()
            if not all(0 <= first <= last for first, last in runs) or sum(b - a for a, b in runs) > 2 * end:
                raise ValueError
            for first, last in runs:
                mask[first:last] = True
            held = np.flatnonzero(mask)
        return Rows(site, positions.astype(np.int64), values, format, sketch, shard, held)


def _renamed(index: Index, renaming: Renaming) -> Index:
    """Of two tensors that get the same name, the later one stays."""
    entries = [(renaming.site(own), own.tensor, piece) for own, piece in index]
    owners = {site: own for site, own, _ in entries}
    renamed = Index()
    for site, own, piece in entries:
        if site.tensor and owners[site] == own:
            renamed.add(site, piece)
    return renamed


def _run_of(manifest: Manifest) -> tuple[object, ...]:
    return manifest.launch, manifest.requests, manifest.ranks


def _finite(text: str) -> float | None:
    """Python's json writes NaN and Infinity where the format has null."""
    return number if math.isfinite(number := float(text)) else None
