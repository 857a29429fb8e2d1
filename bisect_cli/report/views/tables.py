"""The report's tables, as cells of raw text. Each view lays them out and escapes them."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_cli.judge.results import Detail, Finding, TensorSummary
from bisect_cli.judge.tokens import first_difference
from bisect_cli.report.model import Generation, LayerMap, Report, RequestReport
from bisect_cli.report.text import number, place, quoted, setting

VALUE_DIGITS = 6  # a fault in float32 may move only a value's fourth digit
NOT_FINITE = "not finite"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def first(self, count: int) -> Table:
        """The first rows. The title says that there are more."""
        if len(self.rows) <= count:
            return self
        return Table(f"{self.title} (first {count:,} of {len(self.rows):,})", self.header, self.rows[:count])


def differences(report: Report) -> Table:
    def shown(value: object) -> str:
        return "(default)" if value is None else setting(value)

    rows = [[d.key, d.kind, shown(d.a), shown(d.b)] for d in report.differences]
    return Table("What differs", ["key", "kind", "A", "B"], rows)


def versions(report: Report) -> Table:
    a, b = report.sides.a, report.sides.b
    rows = [[key, a.versions.get(key, "-"), b.versions.get(key, "-")] for key in a.versions | b.versions]
    if a.device or b.device:
        rows.append(["device", a.device or "-", b.device or "-"])
    return Table("Versions", ["", "A", "B"], rows)


def settings(report: Report) -> Table:
    a, b = (side.loaded | side.settings for side in (report.sides.a, report.sides.b))
    rows = [[key, *(setting(side.get(key, "-")) for side in (a, b))] for key in a | b]
    return Table("All settings", ["key", "A", "B"], rows)


def steps(request: RequestReport) -> Table:
    rows = [
        [str(n), str(s.token) if s.piece is None else quoted(s.piece), number(s.a), number(s.b), number(s.kl)]
        for n, s in enumerate(request.steps)
    ]
    return Table(
        "Log-probabilities, with the same tokens on both sides", ["step", "token", "A", "B", "KL"], rows
    )


def prompts(report: Report) -> Table:
    """Both tokenizations, from just before they differ. No rows unless that is the first finding."""
    rows = []
    first = report.first
    if first and first.stage == "tokens" and 0 <= first.request < len(report.requests):
        a, b = report.requests[first.request].a, report.requests[first.request].b
        at = first_difference(a.token_ids, b.token_ids)
        if at is not None:
            shown = range(max(at - 2, 0), max(len(a.token_ids), len(b.token_ids)))
            rows = [[f"{n}*" if n == at else str(n), _token(a, n), _token(b, n)] for n in shown]
    return Table("The prompt as each side tokenized it (* first difference)", ["position", "A", "B"], rows)


def _token(side: Generation, position: int) -> str:
    if position >= len(side.token_ids):
        return "-"
    return " ".join(
        [*map(quoted, side.prompt_pieces[position : position + 1]), str(side.token_ids[position])]
    )


def values(detail: Detail | None, finding: Finding | None = None) -> Table:
    rows = [
        [str(v.channel), *(number(x, VALUE_DIGITS, NOT_FINITE) for x in (v.expected, v.actual))]
        for v in (detail.values if detail else [])
    ]
    actual = finding.side.upper() if finding and finding.side in ("a", "b") else "actual"
    return Table(f"The channels that differ most{_at(detail)}", ["channel", "expected", actual], rows)


def heads(detail: Detail) -> Table:
    rows = [[str(head), number(error, missing=NOT_FINITE)] for head, error in enumerate(detail.heads)]
    return Table(f"Error by head{_at(detail)}", ["head", "error"], rows)


def _at(detail: Detail | None) -> str:
    return "" if detail is None or detail.position is None else f" at position {detail.position}"


def layer_name(layer: int | None) -> str:
    return "outside the layers" if layer is None else f"layer {layer}"


def is_over(tensor: TensorSummary) -> bool:
    return tensor.error is None or (tensor.threshold is not None and tensor.error > tensor.threshold)


def worst_first(rows: list[TensorSummary]) -> list[TensorSummary]:
    """Those over their allowance in order of execution, then the rest by how near they come."""
    within = [row for row in rows if not is_over(row)]
    within.sort(key=lambda row: -(row.error or 0) / row.threshold if row.threshold else 0)
    return [*filter(is_over, rows), *within]


def tensors(rows: list[TensorSummary], title: str) -> Table:
    cells = [
        [t.tensor, str(t.step), "-" if t.detail.position is None else str(t.detail.position)]
        + [number(t.error, missing=NOT_FINITE), number(t.threshold), "OVER" if is_over(t) else ""]
        for t in rows
    ]
    return Table(title, ["tensor", "step", "position", "error", "allowed", ""], cells)


def layer_tensors(layer: LayerMap) -> Table:
    return tensors(layer.tensors, f"Each tensor's worst row, {layer_name(layer.layer)}")


def costs(report: Report) -> Table:
    worst = sorted(report.impact.costs, key=lambda cost: (-(cost.kl or 0), -(cost.error or 0)))
    rows = [[place(c.layer, c.tensor), c.format, number(c.error)] for c in worst]
    if any(cost.kl for cost in worst):
        rows = [[*row, number(cost.kl)] for row, cost in zip(rows, worst)]
        return Table("What quantisation costs", ["tensor", "format", "error added", "KL, estimated"], rows)
    return Table("What quantisation costs", ["tensor", "format", "error added"], rows)


def trials(report: Report) -> Table:
    course = report.search or report.shrink
    rows = [
        [
            str(n),
            ", ".join(f"{key}={setting(value)}" for key, value in t.changed.items()),
            t.result,
            t.message,
        ]
        for n, t in enumerate(course.trials if course else [], 1)
    ]
    return Table("The search's trials", ["trial", "changed", "result", "note"], rows)
