"""The line of source at which a fault enters, and each release's version of the lines round it."""

from __future__ import annotations

import textwrap
from pathlib import PureWindowsPath

from bisect_cli.judge.results import Excerpt, Finding, SourceLine
from bisect_cli.report.model import Report
from bisect_cli.report.views.sections import Section

ONE_LINE = 63  # characters of place and code that fit beside a label in 80 columns


def line(finding: Finding) -> Section:
    if finding.line is None:
        return Section("Line", [])
    code = _cited("", finding.line)
    for candidate in finding.line.candidates:
        code += _cited("or ", candidate)
    return Section("Line", [], code=code)


def releases(report: Report) -> list[Section]:
    """A line that the other side's version lacks is marked."""
    excerpts = report.first.line.releases if report.first and report.first.line else {}
    shown = []
    for side, excerpt in sorted(excerpts.items()):
        theirs = {text.strip() for other in excerpts if other != side for text in excerpts[other].lines}
        versions = [
            f"{difference.key} {difference.a if side == 'a' else difference.b}"
            for difference in report.differences
            if difference.kind == "version" and difference.key in excerpt.file.replace("\\", "/").split("/")
        ]
        title = ", ".join([*versions, excerpt.file])
        shown.append(Section(f"In {side.upper()}", [title], code=_numbered(excerpt, theirs)))
    return shown


def _cited(start: str, source: SourceLine) -> list[str]:
    """The file goes by its name alone. The finding's evidence has its whole path."""
    name = PureWindowsPath(source.file).name  # which knows both kinds of slash
    place, code = f"{start}{name}:{source.number}", source.code.strip()
    return [f"{place}   {code}"] if len(place) + len(code) <= ONE_LINE else [place, f"   {code}"]


def _numbered(excerpt: Excerpt, theirs: set[str]) -> list[str]:
    texts = textwrap.dedent("\n".join(text.rstrip().expandtabs(4) for text in excerpt.lines)).split("\n")
    width = len(str(excerpt.first + len(texts) - 1))
    lines = []
    for number, text in enumerate(texts if excerpt.lines else [], excerpt.first):
        mark = ">" if text and text.strip() not in theirs else " "
        lines.append(f"{mark} {number:{width}}  {text}".rstrip())
    return lines
