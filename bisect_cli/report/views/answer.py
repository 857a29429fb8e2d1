"""A report's first lines, the same in every view: does it matter, where, why, and what now."""

from __future__ import annotations

from bisect_cli.judge.results import Finding
from bisect_cli.report.model import Report, SideReport
from bisect_cli.report.text import at_tensor, counted, number, quoted, setting, tensor_or_weight
from bisect_cli.report.views import findings, outputs, sections, source
from bisect_cli.report.views.sections import Section, filled

VERDICTS = {"agree": "AGREES", "diverge": "DIVERGES", "inconclusive": "NO VERDICT"}
LONGEST_LABEL = 28
_GRAPH_ENGINES = ("onnx", "openvino")


def headline(report: Report) -> str:
    """The summary, with what the fault does to the output in the place of where it is."""
    word = VERDICTS[report.verdict]
    if report.first:
        for several_requests in (False, True):
            before, place, after = report.summary.partition(" " + at_tensor(report.first, several_requests))
            if place:
                return f"{before}: {_effect(report, report.first)}{after}"
    if report.summary.startswith(word) or report.plan:
        return report.summary or word
    return f"{word}: {report.summary}" if report.summary else word


def _effect(report: Report, first: Finding) -> str:
    if first.side == "both" and first.error is None and first.stage != "weights":
        return "A and B both come to values that are not finite"
    who = "A" if first.side == "a" else "B"
    fault = f"{who} has a fault" if first.side in ("a", "b") else "the sides differ inside"
    if report.output != "text":
        return _effect_without_text(report, who) or fault
    answered = [request for request in report.requests if request.a.tokens and request.b.tokens]
    steps = [step for step in map(outputs.parting_step, answered) if step is not None]
    if not answered:
        return fault
    if len(answered) > 1:
        if steps:
            return f"{who} answers differently in {len(steps):,} of {len(answered):,} requests"
        return f"{fault}, though all {len(answered):,} requests get the same tokens"
    if not steps:
        return f"{fault}, though both give the same {counted(len(answered[0].b.tokens), 'token')}"
    when = f"after {counted(steps[0], 'token')}" if steps[0] else "from the first token"
    return f"{who} answers differently {when}"


def _effect_without_text(report: Report, who: str) -> str | None:
    impact = report.impact
    if impact.top1_agreement is not None and impact.top1_agreement < 1:
        return f"{who} gives another label"
    if impact.same_order is False:
        return f"{who} puts the results in another order"
    if report.output == "score" and any(request.a.text != request.b.text for request in report.requests):
        return f"{who} gives another score"
    if impact.cosine is not None:
        return f"the cosine between the sides' outputs is {number(impact.cosine, 5)}"
    return None


def under_headline(report: Report) -> list[Section]:
    first = report.first
    if first is None:
        # With no culprit, what matters is how much was looked at.
        extent = [sections.checked(report), sections.impact(report), sections.costs(report)]
        found = [_why(report), _next_step(report), *extent]
    else:
        trials = [] if _is_confirmed(report) else findings.confirmation(report)
        where = [_where(report, first), sections.failures(report)]
        found = [*where, _why(report), *trials, source.line(first), _next_step(report)]
    return filled(*sections.opening(report), *found, sections.boundary(report))


def confirmation_left_out(report: Report) -> list[Section]:
    """The runs that the first lines sum up in the one word "Confirmed"."""
    return findings.confirmation(report) if _is_confirmed(report) else []


def side_label(report: Report, letter: str) -> str:
    """`torch, float32`; or, if both sides are that, the one short thing in which they differ."""
    a, b = _engine_and_format(report.sides.a), _engine_and_format(report.sides.b)
    if a == b and len(report.differences) == 1:
        only = report.differences[0]
        sign = " " if only.kind == "version" else "="
        told = [f"{only.key}{sign}{setting(value)}" if value is not None else a for value in (only.a, only.b)]
        if max(map(len, told)) <= LONGEST_LABEL:
            a, b = told
    return a if letter == "A" else b


def _engine_and_format(side: SideReport) -> str:
    settings = side.settings | side.loaded
    return ", ".join(str(settings[key]) for key in ("engine", "dtype") if settings.get(key))


def _where(report: Report, first: Finding) -> Section:
    place = tensor_or_weight(first)
    side, node = (report.sides.a, first.names.a) if first.side == "a" else (report.sides.b, first.names.b)
    module = first.module or node
    if module and module != first.tensor:
        place += f" ({module})"
    parts = [place]
    if first.position is not None:
        row = "token" if first.tower is None or first.token else "position"
        parts.append(f"{row} {first.position}" + ("" if first.token is None else f" {quoted(first.token)}"))
    if first.step:
        parts.append(f"{first.stage} step {first.step}")
    if first.request or len(report.requests) > 1:
        parts.append(f"request {first.request}")
    if first.rank is not None:
        parts.append(f"rank {first.rank}")
    lines = [", ".join(parts)]
    if node and node != module and side.settings.get("engine") in _GRAPH_ENGINES:
        lines.append(f"in the graph: {node}")
    if layers := findings.failing_layers(first):
        lines.append(f"it fails in {layers}")
    if first.stage == "inputs" and first.shape and first.causes:
        lines.append(first.shape)
    if first.side is None:
        lines.append("which side is wrong is not known")
    return Section("Where", lines)


def _is_confirmed(report: Report) -> bool:
    trials = report.confirmation
    return bool(findings.causes(report) and trials) and all(trial.confirmed for trial in trials)


def _why(report: Report) -> Section:
    lines = [f"{cause.kind}: {cause.evidence}" for cause in findings.causes(report)]
    if _is_confirmed(report):
        lines[-1] += " Confirmed."
    if report.first and not lines:
        lines.append(f"no cause confirmed{findings.measure(report.first)}")
        if report.first.shape:
            lines.append(report.first.shape)
    return Section("Why", lines)


def _next_step(report: Report) -> Section:
    sentences, flags = [], []
    for cause in findings.causes(report):
        # Advice may end in a flag, which gets a line of its own so that it can be copied.
        sentence, found, flag = (cause.advice or "").partition(" Try -")
        if sentence:
            sentences.append(sentence)
        if found:
            flags.append(f"-{flag}")
    if report.first and not sentences:
        if report.output != "text" and _was_padded(report, report.first.request):
            sentences.append(
                "This request was padded in its batch. Run it without `batch`: if the fault goes, "
                "check the attention mask and the positions."
            )
        elif len(report.differences) > 1 and report.search is None:
            sentences.append(
                "Repeat the command with `search` for `run`, to find which setting brings it on."
            )
        else:
            sentences.append("Compare the two sides' code and weights at this place.")
    return Section("Try", list(dict.fromkeys(sentences)), code=list(dict.fromkeys(flags)))


def _was_padded(report: Report, index: int) -> bool:
    own = report.requests[index] if 0 <= index < len(report.requests) else None
    if own is None or own.batch is None:
        return False
    return any(
        each.batch == own.batch and len(each.token_ids) > len(own.token_ids) for each in report.requests
    )
