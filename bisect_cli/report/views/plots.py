"""The page's plots. They hold numbers only: Bokeh reads labels as markup, so no stranger's text goes in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from bokeh.models import (
    ColorBar,
    FixedTicker,
    HoverTool,
    LinearAxis,
    LogColorMapper,
    NumeralTickFormatter,
    Range1d,
    Span,
)
from bokeh.plotting import figure

from bisect_cli.judge.results import Attended
from bisect_cli.report.model import ErrorMap, LayerMap

MAX_COLUMNS = 512
MAX_RANGES = 4096
LOW, HIGH = 1e-3, 1e3

# Blue against orange survives every common colour blindness. The blues are translucent and the ink is a middle
# grey, so that one plot suits a light page and a dark one.
WITHIN = ["#3a8fd02b", "#3a8fd040", "#3a8fd058", "#3a8fd074", "#3a8fd094", "#3a8fd0b8"]
OVER = ["#ffc53d", "#fdab27", "#f68f16", "#ea730a", "#db5703", "#c93c00"]
BLUE, ORANGE, INK = "#3a8fd0", "#ea730a", "#7d8590"


@dataclass(frozen=True)
class Grid:
    """An error map cut to what a page can hold."""

    layers: list[LayerMap]  # in order of execution, the tensors outside the layers last
    positions: list[int]  # [column]
    each: int  # how many of the map's columns a column here covers
    decode: int  # the first column past the prompt


def grid(map: ErrorMap, most_layers: int, most_columns: int) -> Grid:
    # Where not all layers fit, the worst are the ones to keep.
    layers = sorted(map.layers, key=lambda row: -(row.worst or 0))[:most_layers]
    layers.sort(key=lambda row: math.inf if row.layer is None else row.layer)
    each = max(math.ceil(len(map.positions) / min(most_columns, MAX_COLUMNS)), 1)
    positions = map.positions[::each]
    return Grid(layers, positions, each, sum(position < map.prompt_length for position in positions))


def heat_map(grid: Grid, rows: Sequence[Sequence[float | None]]) -> figure | None:
    """`rows` is [layer][the map's column]. None when nothing in it was compared."""
    height, width = len(rows), len(grid.positions)
    cells = np.full((height, width * grid.each), np.nan)
    for n, row in enumerate(rows):
        kept = row[: cells.shape[1]]
        cells[n, : len(kept)] = np.array(kept, float)
    if np.isnan(cells).all():
        return None
    ratios = np.fmax.reduce(cells.reshape(height, width, grid.each), axis=2).clip(0, 1e6).astype(np.float32)
    # The colours change at exactly 1, which is itself still allowed.
    shades = np.where(ratios > 1, ratios.clip(1.01, HIGH), ratios.clip(LOW, 0.99))
    positions = np.tile(np.array(grid.positions, float), (height, 1))

    plot = _figure(min(max(12 * height, 120), 640) + 70, (0, width), (height, 0))
    colours = LogColorMapper(palette=WITHIN + OVER, low=LOW, high=HIGH, nan_color="#00000000")
    source = {"shade": [shades], "ratio": [ratios], "position": [positions]}
    image = plot.image("shade", x=0, y=0, dw=width, dh=height, source=source, color_mapper=colours)
    tips = [("from position", "@position{0}"), ("times the allowed error", "@ratio{0,0.[000]}")]
    plot.add_tools(HoverTool(renderers=[image], tooltips=tips))

    _label(plot.xaxis, "position", [str(position) for position in grid.positions], 16)
    _label(plot.yaxis, "layer", ["other" if row.layer is None else str(row.layer) for row in grid.layers], 16)
    _mark_decode(plot, grid.decode, width)
    key = ColorBar(color_mapper=colours, width=12, background_fill_alpha=0, major_label_text_color=INK)
    key.update(
        ticker=FixedTicker(ticks=[0.01, 0.1, 1, 10, 100]), formatter=NumeralTickFormatter(format="0.[00]")
    )
    plot.add_layout(key, "right")
    return plot


def attention(attended: Attended) -> figure:
    """Two bands: the positions that the row should have attended to, and those that it did."""
    bands = [attended.expected[:MAX_RANGES], attended.actual[:MAX_RANGES]]
    end = max([attended.position, 0, *(last for band in bands for _, last in band)])
    plot = _figure(150, (-0.5, end + 0.5), (2, 0))
    for n, (band, colour) in enumerate(zip(bands, (BLUE, ORANGE))):
        left, right = [first - 0.5 for first, _ in band], [last + 0.5 for _, last in band]
        plot.quad(left=left, right=right, top=n + 0.15, bottom=n + 0.85, color=colour)
    plot.xaxis.axis_label = "position"
    plot.xaxis.ticker.min_interval = 1
    _label(plot.yaxis, "", ["expected", "actual"], 2)
    return plot


def _figure(height: int, x: tuple[float, float], y: tuple[float, float]) -> Any:
    plot: Any = figure(height=height, sizing_mode="stretch_width", tools="xbox_zoom,reset")
    plot.update(x_range=Range1d(*x), y_range=Range1d(*y), background_fill_color=None, border_fill_color=None)
    plot.update(outline_line_color=INK, outline_line_alpha=0.4)
    plot.toolbar.logo = None
    plot.grid.visible = False
    plot.axis.axis_line_color = plot.axis.minor_tick_line_color = None
    plot.axis.major_tick_line_color = plot.axis.major_label_text_color = plot.axis.axis_label_text_color = INK
    plot.axis.axis_label_text_font_style = "normal"
    return plot


def _label(axis: Any, title: str, names: list[str], most: int) -> None:
    """Ticks in the middle of cells. The first and the last always have one."""
    gap, last = math.ceil(len(names) / most), len(names) - 1
    chosen = [*range(0, last - gap // 2, gap), last]
    axis.axis_label = title
    axis.ticker = FixedTicker(ticks=[n + 0.5 for n in chosen])
    axis.major_label_overrides = {n + 0.5: names[n] for n in chosen}


def _mark_decode(plot: Any, decode: int, width: int) -> None:
    stages = {decode / 2: "prefill"} if decode else {}
    if decode < width:
        stages[(decode + width) / 2] = "decode"
        plot.add_layout(
            Span(location=decode, dimension="height", line_color=INK, line_width=2, line_dash="dashed")
        )
    axis = LinearAxis(ticker=FixedTicker(ticks=list(stages)), major_label_overrides=dict(stages.items()))
    axis.update(axis_line_color=None, major_tick_line_color=None, major_label_text_color=INK)
    axis.update(major_label_text_font_size="13px", major_label_standoff=0)
    plot.add_layout(axis, "above")
