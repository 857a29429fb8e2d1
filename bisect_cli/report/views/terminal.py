"""The report on one screen: verdict, symptom, place, cause, next step."""

from __future__ import annotations

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from bisect_cli.report.model import Report, RequestReport
from bisect_cli.report.text import clip, counted, listed, setting, spans
from bisect_cli.report.views import findings, outputs, sections, tables
from bisect_cli.report.views.screen import Screen
from bisect_cli.report.views.sections import Section
from bisect_cli.report.views.strip import strip
from bisect_cli.runs import runs

MOST_DIFFERENCES = 6
MOST_OTHERS = 3
MOST_NOTES = 5

_VERDICT_STYLES = {"agree": "bold green", "diverge": "bold red", "inconclusive": "bold yellow"}
_LABEL_STYLES = {"Error": "bold red", "Warning": "bold yellow", "Try": "bold cyan"}


def print_report(report: Report, console: Console, verbose: bool = False) -> None:
    screen = Screen(console)
    _verdict(screen, report)
    screen.gap()
    _sections(screen, sections.opening(report))
    screen.field("Log", sections.log_end(report))
    screen.gap()
    screen.field("Settings", _differences(report))
    _requests(screen, report)
    screen.gap()
    if verbose:
        _layers(screen, report)
    screen.gap()
    _culprit(screen, report)
    _sections(screen, findings.explanation(report))
    _sections(screen, [findings.others(report)], MOST_OTHERS)
    screen.gap()
    _sections(screen, sections.effects(report))
    _sections(screen, sections.limits(report), MOST_NOTES)
    _sections(screen, sections.unpaired(report))
    if report.command:  # never wrapped or cut, so that it can be copied
        screen.field("Command", [Text(screen.safe(report.command))])


def _verdict(screen: Screen, report: Report) -> None:
    headline, word = screen.text(sections.headline(report), "bold"), sections.VERDICTS[report.verdict]
    if headline.plain.startswith(word):
        headline.stylize(_VERDICT_STYLES[report.verdict], 0, len(word))
    screen.paragraph(headline)


def _sections(screen: Screen, shown: list[Section], most: int = 40) -> None:
    for section in shown:
        lines = section.lines
        if len(lines) > most + 1:
            lines = [*lines[:most], f"and {len(lines) - most:,} more, which --markdown - lists"]
        screen.field(section.label, lines, _LABEL_STYLES.get(section.label, "bold"))


def _differences(report: Report) -> list[str]:
    if not report.differences:
        return []
    lines = []
    for letter in "ab":
        pairs = [
            f"{d.key}{'==' if d.kind == 'version' else '='}{clip(setting(getattr(d, letter)), 80)}"
            for d in report.differences
            if getattr(d, letter) is not None
        ]
        lines.append(f"{letter.upper()}  {listed(pairs, MOST_DIFFERENCES) or '(defaults)'}")
    return lines


def _requests(screen: Screen, report: Report) -> None:
    if not report.requests:
        return
    (index, request), *others = outputs.in_focus(report)
    if prompt := outputs.prompt(request):
        which = f"request {index}, " if others else ""
        note = f"  ({which}{counted(len(request.token_ids), 'token')})"
        start = screen.tail(prompt, max(screen.room - len(note), 8))
        screen.field(
            "Prompt", [Text.assemble(start, (screen.head(note, screen.room - cell_len(start)), "dim"))]
        )
    if (pieces := tables.prompts(report)).rows:
        screen.field("Tokens", screen.sideways(pieces, cell=24))
    screen.field("Output", _outputs(screen, request))
    screen.field("Log-prob", _logprobs(screen, request))
    if others:
        parted = [n for n, other in others if outputs.parting_step(other) is not None]
        same = sum(bool(other.a.tokens) and other.a.tokens == other.b.tokens for _, other in others)
        facts = [f"outputs differ in request {spans(runs(parted))}"] if parted else []
        facts += [f"{same:,} with the same output on both sides"] if same else []
        screen.field("Requests", ["; ".join([f"{len(others):,} more", *facts])])


def _outputs(screen: Screen, request: RequestReport) -> list[str | Text]:
    said, room = outputs.said(request), screen.room - 3
    lines: list[str | Text] = []
    column = None
    for letter, side in said.items():
        before = screen.tail(side.before, room // 2) if side.marked else screen.head(side.before, room)
        line = Text(before + screen.head(side.marked + side.after, room - cell_len(before)))
        if side.marked:
            line.stylize("reverse", len(before), len(before) + len(screen.safe(side.marked)))
            column = cell_len(before) + (side.marked.startswith(" ") and not side.marked.isspace())
        lines.append(Text.assemble(f"{letter}  ", line))
    if said and (parting := outputs.parting(request)):
        if column is None:
            lines.append(parting)
        elif column + 2 + len(parting) <= room:  # the caret marks the token where there is no colour
            lines.append(Text(f"   {' ' * column}^ {parting}", "dim"))
        else:
            lines += [Text(f"   {' ' * column}^", "dim"), parting]
    return lines


def _logprobs(screen: Screen, request: RequestReport) -> list[Text]:
    """As many steps as fit, from just before the outputs part."""
    start = max(min(outputs.parting_step(request) or 0, len(request.steps)) - 2, 0)
    rows = [row[1:4] for row in tables.steps(request).rows[start:]]
    header = [f"from step {start}" if start else "token", "A", "B"]
    return screen.sideways(tables.Table("", header, rows)) if rows else []


def _layers(screen: Screen, report: Report) -> None:
    layers = {
        row.layer: row.worst for row in (report.map.layers if report.map else []) if row.layer is not None
    }
    numbers = sorted(layers)
    screen.field("Layers", strip(screen, numbers, [layers[n] for n in numbers]))


def _culprit(screen: Screen, report: Report) -> None:
    if first := report.first:
        _sections(screen, [findings.culprit(first)])
        if (values := tables.values(first.detail, first)).rows:
            screen.field("", screen.sideways(values))
