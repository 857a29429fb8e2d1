"""A strip of error over allowance, one character a layer or position."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rich.text import Text

from bisect_cli.report.views.screen import Screen

FAR_OVER = 10
_STYLES = ("dim", "dim", "yellow", "red")


def strip(screen: Screen, numbers: Sequence[int], ratios: Sequence[float | None]) -> list[Text]:
    """A ruler, the strip and its key. Where there is too little room, a character shows the worst of several."""
    count = min(len(numbers), len(ratios))
    if not count:
        return []
    glyphs = "?·▄█" if screen.can_show("·▄█") else "?.+#"
    each = math.ceil(count / screen.room)
    levels = [max(map(_level, ratios[start : min(start + each, count)])) for start in range(0, count, each)]
    bar = Text.assemble(*((glyphs[level], _STYLES[level]) for level in levels))

    ruler = ""
    last = str(numbers[count - 1])
    for column in range(0, len(levels), 10):
        mark = str(numbers[column * each])
        if len(ruler) <= column and column + len(mark) <= screen.room:
            ruler = ruler.ljust(column) + mark
    if len(ruler) + len(last) < len(levels):
        ruler += last.rjust(len(levels) - len(ruler))

    meanings = ("not compared", "as expected", "off", f"off by {FAR_OVER}x the limit")
    key = Text("  ".join(f"{glyphs[level]} {meanings[level]}" for level in sorted(set(levels))), "dim")
    if bar.cell_len + 3 + key.cell_len <= screen.room:
        return [Text(ruler, "dim"), Text.assemble(bar, "   ", key)]
    return [Text(ruler, "dim"), bar, Text(screen.head(key.plain, screen.room), "dim")]


def _level(ratio: float | None) -> int:
    """The place of a ratio's glyph, style and meaning."""
    if ratio is None:
        return 0
    if ratio > FAR_OVER:
        return 3
    return 2 if ratio > 1 else 1
