"""One layer or one tensor of a report, in the terminal."""

from __future__ import annotations

from rich.console import Console

from bisect_cli.errors import CaseError
from bisect_cli.judge.results import TensorSummary
from bisect_cli.report.model import ErrorMap, LayerMap, Report
from bisect_cli.report.text import listed, number, place, plain, spans
from bisect_cli.report.views import answer, tables
from bisect_cli.report.views.screen import Screen
from bisect_cli.report.views.strip import strip
from bisect_cli.runs import runs


def print_drill(
    report: Report, console: Console, layer: int | None = None, tensor: str | None = None
) -> None:
    """A layer's tensors; a tensor in every layer; or, given both, that tensor's heads and values."""
    if report.map is None or not report.map.layers:
        raise CaseError("This report compared no layers, so show it without --layer and --tensor.")
    layers = _choose(report.map, layer)
    found = [(row, summary) for row in layers for summary in row.tensors if summary.tensor == tensor]
    if tensor is not None and not found:
        known = listed(list(dict.fromkeys(summary.tensor for row in layers for summary in row.tensors)), 30)
        scope = "The report" if layer is None else f"Layer {layer}"
        raise CaseError(plain(f"{scope} has no tensor {tensor}; it has {known or 'none'}."))

    screen = Screen(console)
    screen.paragraph(screen.text(answer.headline(report), "bold"))
    if tensor is None:
        for row in layers:
            _layer(screen, report.map, row)
    elif len(found) == 1:
        _tensor(screen, *found[0])
    else:
        table = tables.tensors([summary for _, summary in found], "")
        rows = [[str(row.layer), *cells[1:]] for (row, _), cells in zip(found, table.rows)]
        screen.table(
            tables.Table(f"The worst row of {tensor} in each layer", ["layer", *table.header[1:]], rows)
        )
    if layer is None and tensor in (None, "logits") and 0 <= report.map.request < len(report.requests):
        screen.table(tables.steps(report.requests[report.map.request]))


def _choose(map: ErrorMap, layer: int | None) -> list[LayerMap]:
    chosen = [row for row in map.layers if layer is None or row.layer == layer]
    if not chosen:
        known = spans(runs(row.layer for row in map.layers if row.layer is not None))
        raise CaseError(f"The report has no layer {layer}; it has layers {known}.")
    return chosen


def _layer(screen: Screen, map: ErrorMap, layer: LayerMap) -> None:
    screen.table(tables.layer_tensors(layer))
    screen.gap()
    screen.field("Positions", strip(screen, map.positions, layer.ratios))
    screen.field("KV cache", strip(screen, map.positions, layer.cache))
    if layer.drift is not None:
        screen.field("Drift", [f"{number(layer.drift)} between the sides' outputs, on the median row"])
    if over := next(filter(tables.is_over, layer.tensors), None):
        values = tables.values(over.detail)
        screen.table(tables.Table(f"{values.title} in {over.tensor}", values.header, values.rows))


def _tensor(screen: Screen, layer: LayerMap, summary: TensorSummary) -> None:
    screen.table(tables.tensors([summary], f"The worst row of {place(layer.layer, summary.tensor)}"))
    screen.table(tables.heads(summary.detail))
    screen.table(tables.values(summary.detail))
