"""Lays labelled lines and tables out on a console of any width and encoding. No text is read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from bisect_cli.report.text import clip, plain
from bisect_cli.report.views import pasted
from bisect_cli.report.views.tables import Table

MAX_WIDTH = 100
MIN_WIDTH = 24
MARGIN = 14  # two spaces, the longest label, and one more
NARROW = 60  # below this, a label takes a line of its own
MAX_LINE = 20_000  # a hint may hold a command with a long list of rows
GAP = "  "


class Screen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self.width = max(min(console.width, MAX_WIDTH), MIN_WIDTH)
        self._margin = MARGIN if self.width >= NARROW else 4
        self.room = self.width - self._margin  # beside a label
        self._gap = False

    def safe(self, text: str) -> str:
        encoding = self._console.encoding
        return plain(text).encode(encoding, "backslashreplace").decode(encoding)

    def can_show(self, text: str) -> bool:
        return self.safe(text) == text

    def text(self, text: str, style: str = "") -> Text:
        return Text.assemble((self.safe(clip(text, MAX_LINE)), style))

    def head(self, text: str, cells: int) -> str:
        """The start of a text, in at most so many cells."""
        text = self.safe(text[: cells + 1])
        return text if cell_len(text) <= cells else set_cell_size(text, max(cells - 3, 0)) + "..."

    def tail(self, text: str, cells: int) -> str:
        text = self.safe(text[-cells - 1 :])
        return text if cell_len(text) <= cells else "..." + set_cell_size(text[::-1], max(cells - 3, 0))[::-1]

    def gap(self) -> None:
        """A blank line, if anything follows."""
        self._gap = True

    def line(self, text: Text) -> None:
        if self._gap:
            self._console.print()
            self._gap = False
        text.rstrip()
        self._console.print(text, soft_wrap=True)

    def paragraph(self, text: Text) -> None:
        for line in _wrapped(text, self.width):
            self.line(line)

    def field(self, label: str, lines: Iterable[str | Text], style: str = "bold") -> None:
        """Strings are escaped and wrapped. A Text was made with `safe` and is printed as it is."""
        lines = list(lines)
        indent = GAP if len(lines) > 1 else ""  # so that each of several sentences can be told from the next
        for line in lines:
            for part in [line] if isinstance(line, Text) else _wrapped(self.text(line), self.room, indent):
                if label and self._margin < MARGIN:
                    self.line(Text.assemble("  ", (label, style)))
                    label = ""
                self.line(Text.assemble("  ", (label, style), " " * (self._margin - 2 - len(label)), part))
                label = ""

    def sideways(self, table: Table, cell: int = 16) -> list[Text]:
        """A table turned so that each row is a column, with as many as fit."""
        lines = [Text() for _ in table.header]
        for row in [table.header, *table.rows[: self.room]]:
            cells = [self.head(text, cell) for text in row]
            width = max(map(cell_len, cells))
            if lines[0].cell_len + width > self.room:
                break
            for line, text in zip(lines, cells):
                line.append(set_cell_size(text, width) + GAP, "dim" if row is table.header else "")
        return lines

    def table(self, table: Table) -> None:
        if not table.rows:
            return
        self.gap()
        self.paragraph(self.text(table.title, "bold"))
        rows = [[self.head(text, self.width) for text in row] for row in [table.header, *table.rows]]
        widths = [max(map(cell_len, column)) for column in zip(*rows)]
        while sum(widths) + len(GAP) * len(widths) > self.width and max(widths) > 4:
            widths[widths.index(max(widths))] -= 1
        for n, row in enumerate(rows):
            self.line(Text(self._row(row, widths), "dim" if n == 0 else ""))

    def _row(self, cells: Sequence[str], widths: Sequence[int]) -> str:
        return "".join(
            GAP + set_cell_size(self.head(text, width), width) for text, width in zip(cells, widths)
        )


def _wrapped(text: Text, room: int, indent: str = "") -> list[Text]:
    """Breaks only between words. What is too long to fit is left to the terminal, whose wrapping can be copied."""
    breaks, offset, used = [], 0, 0
    for word in pasted.words(text.plain):
        if offset and used + cell_len(word) > room and not word.startswith(" "):
            breaks.append(offset)
            used = len(indent)
        offset, used = offset + len(word), used + cell_len(word)
    first, *rest = text.divide(breaks)
    return [first, *(Text(indent) + line for line in rest)]
