"""Writes rows to a trace's parts as they come, so that a long run never holds them all."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

import numpy as np

from bisect_hooks.core.formats import STORED
from bisect_hooks.core.manifest import VERSION, VERSION_WITH_PACKS, Manifest, array_key, manifest_name
from bisect_hooks.core.packs import FIRST_PACKED_STEP, OpenPack, can_be_packed, is_range
from bisect_hooks.core.tensorfile import write_tensors
from bisect_hooks.core.types import Rows
from bisect_hooks.core.wire import to_json

PART_BYTES = 64 << 20


class TraceWriter:
    """The manifest is written last and at once: a folder without it is no trace."""

    def __init__(
        self, folder: Path, rank: int = 0, ranks: int = 1, launch: str = "", temporary: bool = False
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.rank, self.ranks, self.launch = folder, rank, ranks, launch
        self._parts: list[str] = []
        self._pieces: list[Rows | OpenPack] = []  # of the next part
        self._open: dict[tuple[object, ...], OpenPack] = {}  # the packs among them that may still grow
        self._written = self._bytes = 0
        self._version = VERSION
        self._first_packed = 1 if temporary else FIRST_PACKED_STEP

    def add(self, rows: Rows) -> None:
        """The writer keeps the arrays for a while, so the caller must not change them afterwards."""
        site = rows.site
        tensor = (site.request, site.sequence, site.layer, site.tensor)
        if site.step >= self._first_packed and can_be_packed(rows):
            pack = self._open.get(tensor)
            if pack is None or not pack.continues_with(rows):
                pack = self._open[tensor] = OpenPack(rows)
                self._pieces.append(pack)
                self._version = VERSION_WITH_PACKS
            pack.add(rows)
        else:
            self._open.pop(tensor, None)
            self._pieces.append(rows)
        self._bytes += rows.values.nbytes
        if self._bytes >= PART_BYTES:
            self._flush()

    def finish(self, manifest: Manifest) -> None:
        self._flush()
        manifest = dataclasses.replace(
            manifest,
            parts=tuple(self._parts),
            rank=self.rank,
            ranks=self.ranks,
            launch=self.launch,
            version=self._version,
        )
        write_manifest(self.folder, manifest)

    def _flush(self) -> None:
        arrays = {}
        metadata = {"launch": self.launch} if self.launch else {}
        for number, piece in enumerate(self._pieces, self._written):
            if isinstance(piece, Rows):
                rows, by_role = piece, _arrays(piece)
            else:
                rows, by_role = piece.first, piece.arrays()
            for role, array in by_role.items():
                arrays[array_key(rows.site, number, role)] = array
            if extra := _extra(rows):
                key = array_key(rows.site, number, "sketch" if rows.sketch else "values")
                metadata[key] = json.dumps(extra)
        if arrays:
            self._parts.append(f"rank-{self.rank}-part-{len(self._parts)}.safetensors")
            write_tensors(self.folder / self._parts[-1], arrays, metadata)
        self._written += len(self._pieces)
        self._pieces, self._open, self._bytes = [], {}, 0


def _arrays(rows: Rows) -> dict[str, np.ndarray]:
    """By role."""
    arrays = {
        "sketch" if rows.sketch else "values": rows.values,
        "positions": rows.positions.astype(np.int32),
    }
    if rows.held is not None:
        arrays["held"] = _ranges(rows.held)
    return arrays


def _extra(rows: Rows) -> dict[str, object]:
    extra: dict[str, object] = {}
    if rows.format != STORED[rows.values.dtype]:
        extra["format"] = rows.format
    if rows.shard is not None:
        extra["shard"] = to_json(rows.shard)
    return extra


def write_manifest(folder: Path, manifest: Manifest) -> None:
    path = folder / manifest_name(manifest.rank)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(to_json(manifest), allow_nan=False), encoding="utf-8")
    os.replace(partial, path)


def _ranges(positions: np.ndarray) -> np.ndarray:
    """[range, 2] of first and one past last."""
    if is_range(positions):
        return np.array([[positions[0], positions[-1] + 1]], np.int32)
    ordered = np.unique(positions)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    return np.array([[run[0], run[-1] + 1] for run in runs if len(run)], np.int32).reshape(-1, 2)
