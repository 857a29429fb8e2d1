"""The report as text to paste into an issue."""

from __future__ import annotations

import re

from bisect_cli.report.model import Report, RequestReport
from bisect_cli.report.text import clip, counted, plain, without_home
from bisect_cli.report.views import answer, findings, outputs, sections, source, tables
from bisect_cli.report.views.sections import Section
from bisect_cli.report.views.tables import Table

# GitHub takes 65,536 characters in an issue.
MOST_REQUESTS = 5
MOST_ROWS = 256
MOST_TOKENS = 24
MAX_TEXT = 2000

_WORD = re.compile(r"([\w@#:/.%=?+-]+)")
# What GitHub makes a mention, a reference, a link or an emoji of, even after a backslash.
_LIVE = re.compile(r"@|#\d|://|www\.|GH-\d|:[a-z_+-][\w+-]*:", re.IGNORECASE)
# An underscore inside a word is no emphasis, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARK = re.compile(r"^(\d*)([-+.)])(?=\s|-|$)")


def to_markdown(report: Report) -> str:
    blocks = [f"### {_text(answer.headline(report))}", *map(_section, answer.under_headline(report))]
    if log := sections.log_end(report):
        blocks += ["**The end of the log**", _fenced([clip(line, MAX_TEXT) for line in log])]
    shown = outputs.in_focus(report)[:MOST_REQUESTS]
    for index, request in shown:
        blocks += _symptom(report, request, f", request {index}" if len(report.requests) > 1 else "")
    if len(report.requests) > len(shown):
        blocks.append(f"The JSON report has {counted(len(report.requests) - len(shown), 'more request')}.")
    blocks.append(_table(tables.prompts(report).first(MOST_TOKENS)))
    caveats = [findings.others(report), sections.warnings(report), sections.not_checked(report)]
    blocks += map(_section, [*source.releases(report), *caveats])
    blocks.append(_table(tables.differences(report)))
    if first := report.first:
        blocks += [_section(findings.culprit(first)), _table(tables.values(first.detail, first))]
    evidence = [findings.attention(report), *answer.confirmation_left_out(report)]
    blocks += map(_section, [*evidence, *sections.extent(report), *sections.unpaired(report)])
    if report.command:
        blocks += ["**To reproduce**", _fenced(report.command.split("\n"), "sh")]
    hardware = [f"hardware: {report.hardware}"] if report.hardware else []
    blocks.append(_section(Section("Environment", [f"bisect-cli {report.tool_version}", *hardware])))
    blocks.append(_table(tables.versions(report)))
    folded = [tables.steps(request) for _, request in shown[:1]]
    folded += [tables.trials(report), tables.costs(report), tables.settings(report)]
    blocks += map(_folded, folded)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _symptom(report: Report, request: RequestReport, which: str) -> list[str]:
    prompt = outputs.prompt(request)
    if len(prompt) > MAX_TEXT:
        prompt = "..." + prompt[-MAX_TEXT:]
    rows = [("prompt", prompt)] if prompt else []
    for letter, side in outputs.said(request).items():
        rows.append((f"{letter}  {clip(answer.side_label(report, letter), 40)}", clip(side.whole, MAX_TEXT)))
    width = max((len(label) for label, _ in rows), default=0)
    lines = [f"{label:{width}}  {text}" for label, text in rows]
    parting = outputs.parting(request)
    return [f"**Symptom{which}**" + (f": {parting}" if parting else ""), _fenced(lines)] if lines else []


def _text(text: str) -> str:
    parts = _WORD.split(plain(clip(without_home(text), MAX_TEXT)).strip())
    # Words that need no code span are joined again before escaping, which looks at their neighbours.
    escaped, pending = "", ""
    for part in parts:
        if _LIVE.search(part):
            escaped, pending = escaped + _MARKUP.sub(r"\\\g<0>", pending) + f"`{part}`", ""
        else:
            pending += part
    return escaped + _MARKUP.sub(r"\\\g<0>", pending)


def _item(line: str) -> str:
    return "- " + _LIST_MARK.sub(r"\1\\\2", _text(line))


def _fenced(lines: list[str], language: str = "text") -> str:
    body = "\n".join(plain(without_home(line)) for line in lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}"


def _section(section: Section) -> str:
    if not section.lines and not section.code:
        return ""
    blocks = [f"**{_text(section.label)}**"]
    if len(section.lines) == 1:
        blocks[0] += f": {_text(section.lines[0])}"
    elif section.lines:
        blocks.append("\n".join(map(_item, section.lines)))
    if section.code:
        blocks.append(_fenced([clip(line, MAX_TEXT) for line in section.code[:MOST_ROWS]]))
    return "\n\n".join(blocks)


def _grid(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(_text, row))} |" for row in [table.header, *table.rows])
    return "\n".join([header, "|" + "---|" * len(table.header), *rows])


def _table(table: Table) -> str:
    table = table.first(MOST_ROWS)
    return f"**{_text(table.title)}**\n\n{_grid(table)}" if table.rows else ""


def _folded(table: Table) -> str:
    table = table.first(MOST_ROWS)
    return f"<details><summary>{table.title}</summary>\n\n{_grid(table)}\n\n</details>" if table.rows else ""
