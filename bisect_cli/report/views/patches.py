"""The parts of the page's picture of a fault in a vision tower."""

from __future__ import annotations

import re

from markupsafe import Markup

from bisect_cli.judge.results import MOST_PATCHES, MOST_TILES, Patches, Tile
from bisect_cli.report.text import number

_BASE64 = re.compile(r"[A-Za-z0-9+/=]{1,200000}")


def drawn(patches: Patches | None) -> list[Tile]:
    """A report may be a stranger's, so only tiles that are as a run writes them."""
    if patches is None or patches.columns < 1:
        return []
    return [
        tile
        for tile in patches.tiles[:MOST_TILES]
        if 0 < len(tile.ratios) == patches.rows * patches.columns <= MOST_PATCHES
        and _BASE64.fullmatch(tile.picture)
    ]


def picture(tile: Tile) -> Markup:
    """As markup, since the page cuts long texts short."""
    return Markup("data:image/jpeg;base64,{}").format(tile.picture)


def shapes(patches: Patches, tile: Tile) -> dict[str, Markup]:
    """An SVG path for the patches that are over their allowance, and one for those that were not compared."""
    squares: dict[str, list[str]] = {"over": [], "unseen": []}
    for place, ratio in enumerate(tile.ratios):
        if ratio is None or ratio > 1:
            row, column = divmod(place, patches.columns)
            squares["unseen" if ratio is None else "over"].append(f"M{column} {row}h1v1h-1z")
    return {kind: Markup("".join(found)) for kind, found in squares.items()}


def caption(patches: Patches, tile: Tile) -> str:
    ratios = [ratio for ratio in tile.ratios if ratio is not None]
    over = [ratio for ratio in ratios if ratio > 1]
    which = f"Tile {tile.number} of {patches.of_tiles}: " if patches.of_tiles > 1 else ""
    worst = f", the worst {number(max(over))} times" if over else ""
    return f"{which}{len(over):,} of {len(ratios):,} compared patches are over{worst}"
