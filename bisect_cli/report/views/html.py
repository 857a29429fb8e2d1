"""The report as one HTML file that works offline."""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from bisect_cli.report.model import Report
from bisect_cli.report.text import clip, number, plain, without_home
from bisect_cli.report.views import answer, findings, outputs, pasted, patches, sections, source, tables

MAX_BYTES = 5_000_000


@dataclass(frozen=True)
class _Room:
    """How much of each kind a page shows."""

    layers: int
    columns: int
    tensors: int  # of a layer, with heads and values
    rows: int  # of a table, or lines of a section
    requests: int
    characters: int


# Tried in turn until the page fits. The last is small enough for any report.
_ROOMS = (
    _Room(256, 512, 64, 2048, 32, 20_000),
    _Room(256, 256, 3, 128, 8, 2000),
    _Room(16, 64, 1, 12, 2, 300),
)


def to_html(report: Report) -> str:
    for room in _ROOMS:
        page = _render(report, room)
        if len(page.encode()) < MAX_BYTES:
            break
    return page


def _render(report: Report, room: _Room) -> str:
    # Bokeh takes most of a second to import, which the other views should not pay.
    from bokeh.embed import json_item
    from bokeh.resources import Resources

    from bisect_cli.report.views import plots

    figures: dict[str, Any] = {}
    grid = plots.grid(report.map, room.layers, room.columns) if report.map else None
    if grid:
        figures["errors"] = plots.heat_map(grid, [row.ratios for row in grid.layers])
        figures["cache"] = plots.heat_map(grid, [row.cache for row in grid.layers])
    attended = next((cause.attended for cause in findings.causes(report) if cause.attended), None)
    if attended:
        figures["attention"] = plots.attention(attended)
    items = {name: json_item(figure) for name, figure in figures.items() if figure is not None}
    library = Resources(mode="inline", components=["bokeh"], log_level="warn").js_raw if items else []
    scripts = [*library, _asset("report.js")]

    def shown(value: object) -> object:
        """Every value in the template passes through here, and is then escaped."""
        return value if isinstance(value, Markup) else plain(clip(without_home(str(value)), room.characters))

    templates = jinja2.Environment(
        autoescape=True,
        finalize=shown,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.globals.update(
        answer=answer,
        findings=findings,
        outputs=outputs,
        sections=sections,
        source=source,
        tables=tables,
        number=number,
        patches_view=patches,
        parts=lambda line: pasted.parts(clip(line, room.characters)),
    )
    return templates.from_string(_asset("report.html")).render(
        report=report,
        room=room,
        shortened=room is not _ROOMS[0],
        grid=grid,
        attended=attended,
        plots=items,
        data=Markup(
            json.dumps({"plots": items, "positions": grid.positions if grid else []}).replace("<", r"\u003c")
        ),
        style=Markup(_asset("report.css")),
        scripts=list(map(Markup, scripts)),
        hashes=Markup(" ".join(map(_hash, scripts))),
    )


def _asset(name: str) -> str:
    return (files("bisect_cli.report.views") / "page" / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """The page's policy lets only these scripts run, and lets nothing reach the network."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
