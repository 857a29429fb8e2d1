"""What a recorded trace holds, in the terminal."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.text import Text

from bisect_cli.errors import CaseError
from bisect_cli.report.text import counted, joined, listed, number, place, plain, setting, spans
from bisect_cli.report.views.screen import Screen
from bisect_cli.report.views.tables import VALUE_DIGITS, Table
from bisect_cli.runs import runs
from bisect_hooks.core.names import TOWER, in_order
from bisect_hooks.core.towers import OUTPUT, tower_site

if TYPE_CHECKING:
    from bisect_hooks.core.trace import Trace
    from bisect_hooks.core.types import Request, Site

MOST_REQUESTS = 5
MOST_ROWS = 200
FIRST_VALUES = 4


def print_trace(trace: Trace, console: Console, layer: int | None = None, tensor: str | None = None) -> None:
    """An overview; the sizes of a layer's tensors, or of one tensor in each layer; or one tensor row by row."""
    sites = _choose(trace, layer, tensor)
    screen = Screen(console)
    engine = trace.manifest.description
    screen.paragraph(screen.text(f"TRACE of {engine.engine} in {engine.dtype} on {engine.device}", "bold"))
    screen.gap()
    if layer is None and tensor is None:
        _overview(screen, trace)
        return
    # Sizes are of one sequence, since a position means nothing across several.
    request, sequence = min((site.request, site.sequence) for site in sites)
    screen.field("Showing", [f"request {request}, sequence {sequence}"])
    places: dict[tuple[int | None, str], list[Site]] = {}
    for site in sorted(sites, key=lambda site: site.step):
        if (site.request, site.sequence) == (request, sequence):
            places.setdefault((site.layer, site.tensor), []).append(site)
    if len(places) == 1:
        screen.table(_rows(trace, *places.values()).first(MOST_ROWS))
    else:
        order = {name: n for n, name in enumerate(in_order(name for _, name in places))}
        keys = sorted(places, key=lambda key: (key[0] or 0, order[key[1]]))
        header = ["layer", "tensor", "format", "rows", "width", "rms", "peak", "not finite"]
        screen.table(Table("Tensors, over all steps", header, [_sizes(trace, places[key]) for key in keys]))


def _choose(trace: Trace, layer: int | None, tensor: str | None) -> list[Site]:
    sites = [site for site in trace.sites() if layer is None or site.layer == layer]
    if layer is not None and not sites:
        raise CaseError(f"The trace has no layer {layer}; it has layers {spans(runs(trace.layers()))}.")
    chosen = [site for site in sites if tensor is None or site.tensor == tensor]
    if tensor is not None and not chosen:
        known = listed(in_order(site.tensor for site in sites), 30) or "none"
        scope = "The trace" if layer is None else f"Layer {layer}"
        raise CaseError(plain(f"{scope} has no tensor {tensor}; it has {known}."))
    return chosen


def _overview(screen: Screen, trace: Trace) -> None:
    manifest, engine = trace.manifest, trace.manifest.description
    if settings := engine.settings | manifest.settings:
        screen.field("Settings", [", ".join(f"{key}={setting(value)}" for key, value in settings.items())])
    if engine.versions:
        screen.field("Versions", [", ".join(f"{key} {value}" for key, value in engine.versions.items())])
    if spec := engine.spec:
        sizes = f"{counted(len(spec.layers), 'layer')}, {spec.hidden:,} wide, {counted(spec.heads, 'head')}"
        screen.field("Model", [f"{spec.family}: {sizes} ({spec.kv_heads} KV), {spec.vocab:,} tokens"])

    sequences = manifest.places()
    for index, (request, n) in enumerate(sequences[:MOST_REQUESTS]):
        prompt, output = request.sequences[n], trace.output(request.index, n)
        forced = ", fed another side's tokens" if request.forced else ""
        shape = f"{index}: {counted(len(prompt), 'token')}, {counted(request.steps, 'step')}{forced}"
        asked = joined(output.prompt_pieces) or " ".join(map(str, prompt))
        answered = output.text or " ".join(map(str, output.tokens))
        if engine.gives != "text":
            shape = f"{index}: {counted(len(prompt), 'token')}"
            asked, answered = _as_written(request, n) or asked, _result(trace, request, n)
        screen.gap()
        screen.field("Request", [shape])
        screen.field("Prompt", [Text(screen.tail(asked, screen.room))])
        screen.field("Output", [Text(screen.head(answered, screen.room))])
    screen.gap()
    if len(sequences) > MOST_REQUESTS:
        screen.field("Requests", [f"and {len(sequences) - MOST_REQUESTS:,} more"])

    points = dict.fromkeys(name for request, n in sequences for name in trace.points(request.index, n))
    if points:
        names = listed([name.removeprefix(TOWER) for name in points], 3)
        screen.field("Towers", [f"{counted(len(points), 'tensor')}: {names}"])
    if trace.sites() or not points:
        screen.field("Layers", [spans(runs(trace.layers()))])
        screen.field("Tensors", [listed(in_order(site.tensor for site in trace.sites()), 40) or "none"])
    if manifest.watch.positions is not None:
        screen.field("Rows", [f"of the prompt, in full at positions {spans(runs(manifest.watch.positions))}"])
    screen.field("Weights", [counted(len(manifest.weights), "fingerprint")])
    if manifest.ranks > 1:
        screen.field("Ranks", [str(manifest.ranks)])
    screen.field("Notes", [note.message for note in engine.notes])


def _as_written(request: Request, sequence: int) -> str:
    """A sequence's files and texts. An encoder's tokens often do not show where the spaces were."""
    written = dict(enumerate(request.texts)).get(sequence)
    texts = [written.get("text"), written.get("pair")] if isinstance(written, dict) else [written]
    files = [f"[{Path(each.path).name}]" for each in dict(enumerate(request.media)).get(sequence, ())]
    return " | ".join(files + [text for text in texts if text and isinstance(text, str)])


def _result(trace: Trace, request: Request, sequence: int) -> str:
    """What a model with no decoder gave."""
    rows = trace.read(tower_site(request.index, sequence, OUTPUT))
    if rows is None:
        return "not recorded"
    values = [f"{value:.{VALUE_DIGITS}g}" for value in rows.values.ravel()[:FIRST_VALUES]]
    more = ["..."] if rows.values.size > FIRST_VALUES else []
    gives = trace.manifest.description.gives
    return " ".join(["logits" if gives == "label" else gives, *values, *more])


def _measure(values: np.ndarray) -> tuple[int, float, float]:
    """Of the finite values: how many, their sum of squares, and the largest size."""
    finite = values[np.isfinite(values)].astype(np.float64)
    return finite.size, float(finite @ finite), float(np.abs(finite).max(initial=0))


def _sizes(trace: Trace, sites: list[Site]) -> list[str]:
    count = total = finite = width = 0
    squares = peak = 0.0
    format = "-"
    for rows in filter(None, map(trace.read, sites)):
        good, square, largest = _measure(rows.values)
        count, total, finite = count + len(rows.values), total + rows.values.size, finite + good
        squares, peak = squares + square, max(peak, largest)
        width, format = rows.values.shape[1], rows.format
    rms = (squares / finite) ** 0.5 if finite else None
    layer = "-" if sites[0].layer is None else str(sites[0].layer)
    return [
        layer,
        sites[0].tensor,
        format,
        str(count),
        str(width),
        number(rms),
        number(peak),
        str(total - finite),
    ]


def _rows(trace: Trace, sites: list[Site]) -> Table:
    cells = []
    for rows in filter(None, map(trace.read, sites)):
        for position, row in zip(rows.positions, rows.values):
            finite, squares, peak = _measure(row)
            sizes = [
                number((squares / finite) ** 0.5 if finite else None),
                number(peak),
                str(row.size - finite),
            ]
            start = " ".join(f"{value:.{VALUE_DIGITS}g}" for value in row[:FIRST_VALUES])
            cells.append([str(rows.site.step), str(position), *sizes, start])
    header = ["step", "position", "rms", "peak", "not finite", "first values"]
    return Table(f"The rows of {place(sites[0].layer, sites[0].tensor)}", header, cells)
