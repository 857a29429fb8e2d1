"""Both sides' outputs and their log-probabilities, request by request."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bisect_cli.explain.survey import Said, Survey
from bisect_cli.judge.answers import Answer
from bisect_cli.recording.passes import Passes
from bisect_cli.recording.sources import Source
from bisect_cli.report.build.parts import generation_of
from bisect_cli.report.model import Generation, RequestReport, Step


def request_reports(passes: Passes, survey: Survey) -> tuple[list[RequestReport], float | None]:
    """Also the share of steps at which both sides choose the same token."""
    reports, asked = [], {request.index: request for request in passes.all.requests}
    for line in passes.all.lines:
        answer = survey.answers.get(line.number)
        reports.append(
            RequestReport(
                token_ids=list(asked[line.request].prompts[line.sequence]),
                a=_generation(survey.said[line.number, "a"], passes.b),
                b=_generation(survey.said[line.number, "b"], passes.a),
                steps=list(_steps(answer, passes)) if answer else [],
                parting=answer.parting if answer else None,
                files=passes.prompts[line.number].file_names,
                batch=line.batch,
                series=line.series,
            )
        )
    same = [
        answer.a.tokens[step] == answer.b.tokens[step]
        for answer in survey.answers.values()
        for step in range(len(answer.fed))
        if step in answer.kl or not passes.alone
    ]
    return reports, float(np.mean(same)) if same else None


def _steps(answer: Answer, passes: Passes) -> Iterator[Step]:
    leader = answer.a if passes.leader == "a" else answer.b
    for step, token in enumerate(answer.fed):
        piece = leader.pieces[step] if step < len(leader.pieces) and leader.tokens[step] == token else None
        a, b = (side.logprobs[step] if step < len(side.logprobs) else None for side in (answer.a, answer.b))
        yield Step(token=token, piece=piece, a=a, b=b, kl=answer.kl.get(step))


def _generation(said: Said, other: Source) -> Generation:
    output = said.output
    if output.text is None and other.live:  # a bare runtime's ids, in the other side's words
        pieces = other.runner.pieces(output.tokens) or []
        output = replace(output, text="".join(pieces) if pieces else None, pieces=tuple(pieces))
    return generation_of(output, said.prompt)
