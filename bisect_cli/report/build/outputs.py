"""Both sides' outputs and their log-probabilities, request by request."""

from __future__ import annotations

import numpy as np

from bisect_cli.judge.outputs import parting
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.verdict import kl_by_step
from bisect_cli.record.passes import Passes, Traces
from bisect_cli.record.sources import Source
from bisect_cli.report.model import Generation, RequestReport, Step
from bisect_hooks.core.trace import Trace


def request_reports(passes: Passes, traces: Traces, own: Traces) -> tuple[list[RequestReport], float | None]:
    """Also the share of steps at which both sides choose the same token."""
    reports, same = [], []
    for line in passes.all.lines:
        steps, parted = [], None
        for sides in passes.pairs(passes.sifted or traces, lines=[line]):
            a, b = sides.a.choices, sides.b.choices
            divergences = kl_by_step(sides)
            leader = (a if passes.leader == "a" else b).output
            for step, token in enumerate(sides.b.tokens[len(line.prompt) :][: sides.b.steps].tolist()):
                if step in divergences or not passes.alone:
                    same.append(a.output.tokens[step] == b.output.tokens[step])
                piece = (
                    leader.pieces[step]
                    if step < len(leader.pieces) and leader.tokens[step] == token
                    else None
                )
                first, second = ((side.output.logprobs[step : step + 1] or (None,))[0] for side in (a, b))
                steps.append(Step(token=token, piece=piece, a=first, b=second, kl=divergences.get(step)))
            parted = parting(a, b, sides.b.steps)
        shown = {"a": _generation(own.a, line, passes.b), "b": _generation(own.b, line, passes.a)}
        reports.append(
            RequestReport(
                token_ids=list(line.prompt),
                steps=steps,
                parting=parted,
                batch=line.batch,
                series=line.series,
                **shown,
            )
        )
    return (
        reports,
        float(np.mean(same)) if same else None,
    )


def _generation(trace: Trace, line: Line, other: Source) -> Generation:
    output = trace.output(line.request, line.sequence)
    text, pieces = output.text, list(output.pieces)
    if text is None and other.live:  # a bare runtime's ids, in the other side's words
        pieces = other.runner.pieces(output.tokens) or []
        text = "".join(pieces) if pieces else None
    return Generation(
        text=text,
        tokens=list(output.tokens),
        logprobs=list(output.logprobs),
        pieces=pieces,
        token_ids=list(trace.request(line.request).sequences[line.sequence]),
        prompt_pieces=list(output.prompt_pieces),
    )
