"""The report in the terminal: the answer in a few lines, and the evidence if it is asked for."""

from __future__ import annotations

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from bisect_cli.report.model import Report, RequestReport
from bisect_cli.report.text import clip, counted, listed, setting, spans
from bisect_cli.report.views import answer, findings, outputs, sections, source, tables
from bisect_cli.report.views.screen import GAP, Screen
from bisect_cli.report.views.sections import Section
from bisect_cli.report.views.strip import strip
from bisect_cli.runs import runs

# Without --verbose.
MOST_NOTES = 3
MOST_NOTES_BESIDE_A_CULPRIT = 1
MOST_SOURCE_LINES = 12
# With it. A stranger's report may hold any number.
MOST_LINES = 200

LEAST_OUTPUT = 30  # cells, without which the sides' labels are left out

_VERDICT_STYLES = {"agree": "bold green", "diverge": "bold red", "inconclusive": "bold yellow"}
_LABEL_STYLES = {"Error": "bold red", "Warning": "bold yellow", "Try": "bold cyan"}


def print_report(report: Report, console: Console, verbose: bool = False) -> None:
    screen = Screen(console)
    _verdict(screen, report)
    _sections(screen, answer.under_headline(report))
    screen.field("Log", sections.log_end(report))
    _symptom(screen, report)
    _sections(screen, source.releases(report), MOST_LINES if verbose else MOST_SOURCE_LINES)
    _sections(screen, [findings.others(report) if verbose else findings.others_in_short(report)])
    _sections(screen, [sections.warnings(report)])
    most_notes = MOST_NOTES_BESIDE_A_CULPRIT if report.first else MOST_NOTES
    _sections(screen, [sections.not_checked(report)], MOST_LINES if verbose else most_notes)
    if verbose or report.verdict == "inconclusive":
        _sections(screen, sections.unpaired(report))
    if verbose:
        _evidence(screen, report)
    if report.command and (verbose or report.verdict != "agree"):
        _sections(screen, [Section("Command", [], code=[report.command])])
    if not verbose and report.verdict != "agree" and (report.first or report.requests):
        screen.field("More", ["add --verbose, or --html report.html"], "dim")


def _verdict(screen: Screen, report: Report) -> None:
    headline, word = screen.text(answer.headline(report), "bold"), answer.VERDICTS[report.verdict]
    if headline.plain.startswith(word):
        headline.stylize(_VERDICT_STYLES[report.verdict], 0, len(word))
    screen.paragraph(headline)


def _sections(screen: Screen, shown: list[Section], most: int = MOST_LINES) -> None:
    for section in shown:
        lines: list[str | Text] = [*section.lines, *(Text(screen.safe(code)) for code in section.code)]
        if len(lines) > most + 1:
            flag = "--verbose" if most < MOST_LINES else "--json -"
            lines = [*lines[:most], f"and {len(lines) - most:,} more: see {flag}"]
        screen.field(screen.safe(section.label), lines, _LABEL_STYLES.get(section.label, "bold"))


def _symptom(screen: Screen, report: Report) -> None:
    if not report.requests:
        return
    (index, request), *others = outputs.in_focus(report)
    said = outputs.said(request)
    if others:
        screen.field("Requests", [_requests(report, index)])
    if (pieces := tables.prompts(report)).rows:
        screen.field("Tokens", screen.sideways(pieces, cell=24))
    if said and report.verdict == "agree" and said["A"] == said["B"]:
        both = f"both say {said['A'].whole.strip(' ')}"
        screen.field("Output", [Text(screen.head(both, screen.room))])
    elif said and report.verdict == "agree":
        _outputs(screen, report, request)
    elif said:
        screen.gap()
        _outputs(screen, report, request)
        screen.gap()


def _requests(report: Report, shown: int) -> str:
    requests = report.requests
    parted = [n for n, request in enumerate(requests) if outputs.parting_step(request) is not None]
    same = sum(bool(request.a.tokens) and request.a.tokens == request.b.tokens for request in requests)
    facts = [f"outputs differ in request {spans(runs(parted))}"] if parted else []
    facts += [f"{same:,} with the same output"] if same else []
    return "; ".join([f"{len(requests):,} in all", *facts, f"request {shown} is shown"])


def _outputs(screen: Screen, report: Report, request: RequestReport) -> None:
    labels = {letter: screen.head(answer.side_label(report, letter), answer.LONGEST_LABEL) for letter in "AB"}
    width = max(map(cell_len, labels.values()))
    if screen.width - width - 7 < LEAST_OUTPUT:
        width = 0
    starts = {
        letter: f"{GAP}{letter}{GAP}" + (set_cell_size(label, width) + GAP if width else "")
        for letter, label in labels.items()
    }
    margin = cell_len(starts["A"])
    room = screen.width - margin
    column = None
    for letter, side in outputs.said(request).items():
        before = screen.tail(side.before, room // 2) if side.marked else screen.head(side.before, room)
        line = Text(before + screen.head(side.marked + side.after, room - cell_len(before)))
        if side.marked:
            line.stylize("reverse", len(before), len(before) + len(screen.safe(side.marked)))
            column = margin + cell_len(before)
            if side.marked.startswith(" ") and not side.marked.isspace():
                column += 1  # to the word's first letter
        screen.line(Text.assemble((starts[letter], "bold"), line))
    if parting := outputs.parting(request):
        caret = "" if column is None else f"{' ' * column}^"  # it marks the token where there is no colour
        if caret and len(caret) + 1 + len(parting) <= screen.width:
            screen.line(Text(f"{caret} {parting}", "dim"))
            return
        if caret and report.verdict != "agree":
            screen.line(Text(caret, "dim"))
        screen.paragraph(screen.text(GAP + parting, "dim"))


def _evidence(screen: Screen, report: Report) -> None:
    screen.gap()
    screen.field("Settings", _differences(report))
    if report.requests:
        _, request = outputs.in_focus(report)[0]
        screen.field("Prompt", _prompt(screen, request))
        screen.field("Log-prob", _logprobs(screen, request))
    screen.gap()
    _layers(screen, report)
    screen.gap()
    _culprit(screen, report)
    _sections(screen, [findings.attention(report), *answer.confirmation_left_out(report)])
    screen.gap()
    _sections(screen, sections.extent(report))


def _differences(report: Report) -> list[str]:
    if not report.differences:
        return []
    lines = []
    for letter in "ab":
        pairs = [
            f"{d.key}{'==' if d.kind == 'version' else '='}{_value(getattr(d, letter))}"
            for d in report.differences
            if getattr(d, letter) is not None
        ]
        lines.append(f"{letter.upper()}  {listed(pairs, MOST_LINES) or '(defaults)'}")
    return lines


def _value(value: object) -> str:
    """A template or a table is cut short, and a path never is."""
    text = setting(value)
    return clip(text, 80) if "{" in text or text.startswith("[") else text


def _prompt(screen: Screen, request: RequestReport) -> list[Text]:
    if not (prompt := outputs.prompt(request)):
        return []
    note = f"  ({counted(len(request.token_ids), 'token')})"
    start = screen.tail(prompt, max(screen.room - len(note), 8))
    return [Text.assemble(start, (screen.head(note, screen.room - cell_len(start)), "dim"))]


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
