"""A side's trace, cut down to its sketches and the culprit's layer."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bisect_cli.bundle.privacy import shareable
from bisect_cli.case.types import Case
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.results import Finding
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Note, Rows
from bisect_hooks.core.wire import from_json, to_json

# Tried in turn until the trace fits: how many positions on each side of the culprit are kept of its layer
# (None: all that were recorded), and every how many positions a sketch is.
_CUTS = ((None, 1), (128, 1), (32, 2), (8, 8), (1, 64))
_OVERHEAD = 200  # bytes that each piece adds to the file's header


def trimmed(
    trace: Trace, line: Line, culprit: Finding | None, case: Case, most_bytes: int
) -> dict[str, bytes]:
    """The files of the smaller trace. Empty if even the least of it does not fit."""
    for reach, stride in _CUTS:
        if sum(_size(rows) for rows in _kept(trace, line, culprit, reach, stride)) > most_bytes:
            continue
        with tempfile.TemporaryDirectory(prefix="bisect-cli-") as folder:
            writer = TraceWriter(Path(folder))
            for rows in _kept(trace, line, culprit, reach, stride):
                writer.add(rows)
            writer.finish(_shared(trace.manifest, case))
            return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
    return {}


def _shared(manifest: Manifest, case: Case) -> Manifest:
    note = Note("trimmed", "This trace was trimmed for a bug report to its sketches and the culprit's layer.")
    description = replace(manifest.description, notes=(*manifest.description.notes, note))
    # Cleaned, a text would no longer be the one that its tokens came from.
    requests = tuple(
        replace(
            request, texts=tuple(text if shareable(text, case) == text else None for text in request.texts)
        )
        for request in manifest.requests
    )
    return from_json(
        Manifest, shareable(to_json(replace(manifest, description=description, requests=requests)), case)
    )


def _kept(
    trace: Trace, line: Line, culprit: Finding | None, reach: int | None, stride: int
) -> Iterator[Rows]:
    wanted = _wanted(trace, line, culprit) if culprit else set()
    centre = (culprit.position or 0) if culprit else 0
    for sketch in (False, True):
        for site in trace.sites(sketch):
            if (site.request, site.sequence) != (line.request, line.sequence):
                continue
            if not sketch and (site.layer, site.tensor) not in wanted:
                continue
            for rows in trace.pieces(site, sketch):
                near = np.abs(rows.positions - centre) <= (np.inf if reach is None else reach)
                keep = rows.positions % stride == 0 if sketch else near
                # What a cache held is told against what was written, so it goes when that is cut.
                if rows.held is not None and reach is None:
                    yield rows
                elif rows.held is None and keep.any():
                    yield replace(rows, positions=rows.positions[keep], values=rows.values[keep])


def _wanted(trace: Trace, line: Line, culprit: Finding) -> set[tuple[int | None, str]]:
    """The culprit's layer, and what enters it."""
    layer = culprit.layer
    if layer is None:
        return {(None, "final_norm"), (None, culprit.tensor), (max(trace.layers(), default=0), "out")}
    own = {(layer, tensor) for tensor in trace.tensors(line.request, line.sequence, layer)}
    return {*own, (layer - 1, "out") if layer else (None, "embed")}


def _size(rows: Rows) -> int:
    return rows.values.nbytes + 4 * len(rows.positions) + _OVERHEAD
