"""Writes rows to a trace's parts as they come, so that a long run never holds them all."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

import numpy as np

from bisect_hooks.core.formats import STORED
from bisect_hooks.core.manifest import Manifest, array_key, manifest_name
from bisect_hooks.core.tensorfile import write_tensors
from bisect_hooks.core.types import Rows
from bisect_hooks.core.wire import to_json

PART_BYTES = 64 << 20


class TraceWriter:
    """The manifest is written last and at once: a folder without it is no trace."""

    def __init__(self, folder: Path, rank: int = 0, ranks: int = 1, launch: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.rank, self.ranks, self.launch = folder, rank, ranks, launch
        self._parts: list[str] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._metadata: dict[str, str] = {}
        self._pieces = self._bytes = 0

    def add(self, rows: Rows) -> None:
        """The writer keeps `rows.values` for a while, so the caller must not change it afterwards."""
        piece, self._pieces = self._pieces, self._pieces + 1
        key = array_key(rows.site, piece, "sketch" if rows.sketch else "values")
        self._arrays[key] = rows.values
        self._arrays[array_key(rows.site, piece, "positions")] = rows.positions.astype(np.int32)
        if rows.held is not None:
            self._arrays[array_key(rows.site, piece, "held")] = _ranges(rows.held)
        extra: dict[str, object] = {}
        if rows.format != STORED[rows.values.dtype]:
            extra["format"] = rows.format
        if rows.shard is not None:
            extra["shard"] = to_json(rows.shard)
        if extra:
            self._metadata[key] = json.dumps(extra)
        self._bytes += rows.values.nbytes
        if self._bytes >= PART_BYTES:
            self._flush()

    def finish(self, manifest: Manifest) -> None:
        self._flush()
        manifest = dataclasses.replace(
            manifest, parts=tuple(self._parts), rank=self.rank, ranks=self.ranks, launch=self.launch
        )
        write_manifest(self.folder, manifest)

    def _flush(self) -> None:
        if self._arrays:
            self._parts.append(f"rank-{self.rank}-part-{len(self._parts)}.safetensors")
            self._metadata |= {"launch": self.launch} if self.launch else {}
            write_tensors(self.folder / self._parts[-1], self._arrays, self._metadata)
        self._arrays, self._metadata, self._bytes = {}, {}, 0


def write_manifest(folder: Path, manifest: Manifest) -> None:
    path = folder / manifest_name(manifest.rank)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(to_json(manifest), allow_nan=False), encoding="utf-8")
    os.replace(partial, path)


def _ranges(positions: np.ndarray) -> np.ndarray:
    """[range, 2] of first and one past last."""
    if len(positions) and (positions[1:] - positions[:-1] == 1).all():
        return np.array([[positions[0], positions[-1] + 1]], np.int32)
    ordered = np.unique(positions)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    return np.array([[run[0], run[-1] + 1] for run in runs if len(run)], np.int32).reshape(-1, 2)
