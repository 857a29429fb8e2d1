"""Of several requests: which fail, and what sets them apart."""

from __future__ import annotations

import json

from bisect_cli.explain.findings import token_faults
from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.in_common import Tried, in_common
from bisect_cli.report.model import Failures


def failures(outcome: Outcome) -> Failures | None:
    survey, lines = outcome.survey, outcome.passes.all.lines
    stages = {fault.finding.stage for fault in outcome.faults}
    if len(lines) < 2 or not stages or "weights" in stages:
        return None
    found = [fault.finding for fault in outcome.faults if fault.finding.position is not None]
    found += token_faults(outcome.passes, outcome.case.options)
    if not outcome.evidence.faults:
        found += [answer.fault for answer in survey.answers.values() if answer.fault]
    wrong = {finding.request: finding.position for finding in found} | survey.failing
    if not wrong:
        return None
    # Tokens and what follows the logits are compared in every request.
    judged = set(survey.answers) if stages <= {"tokens", "sampling"} else survey.examined
    tried = []
    pieces: dict[int, str] = {}
    for line in lines:
        answer = survey.answers.get(line.number)
        if answer and (line.number in judged or line.number in wrong):
            tried.append(Tried(line, line.prompt + answer.fed, line.number in wrong, wrong.get(line.number)))
            pieces.update(zip(answer.a.tokens, answer.a.pieces))
            pieces.update(zip(line.prompt, answer.a.prompt_pieces))
    quoted = {token: json.dumps(piece, ensure_ascii=False) for token, piece in pieces.items()}
    return Failures(
        requests=sorted(wrong), judged=len(judged | set(wrong)), in_common=in_common(tried, lines, quoted)
    )
