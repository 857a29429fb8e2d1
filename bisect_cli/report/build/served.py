"""Puts a comparison with a server into the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bisect_cli.case.addresses import is_server
from bisect_cli.case.secrets import redact
from bisect_cli.case.types import Side
from bisect_cli.explain.served_outcome import Answered, ServedOutcome
from bisect_cli.judge.logprobs import listed_kl
from bisect_cli.judge.outputs import WIDEST_TIE, kl_limit
from bisect_cli.judge.results import Difference, Finding, Parting
from bisect_cli.judge.served import Followed
from bisect_cli.recording.served import Model
from bisect_cli.report.build import served_notes as notes
from bisect_cli.report.build import served_words as words
from bisect_cli.report.build.parts import error_of, generation_of, hardware, side_report
from bisect_cli.report.model import (
    Coverage,
    Generation,
    Impact,
    Report,
    RequestReport,
    SideReport,
    Sides,
    Step,
)
from bisect_hooks.core.replies import Choice, Reply, ServerDescription


def write_served_report(outcome: ServedOutcome) -> Report:
    followed = {one.number: one for one in outcome.followed}
    requests = [_request(outcome, number, followed.get(number)) for number in range(len(outcome.prompts))]
    findings = [_placed(outcome, finding, requests[finding.request]) for finding in outcome.findings]
    divergences = [step.kl for request in requests for step in request.steps if step.kl is not None]
    same = [a.token == b.token for one in outcome.followed for a, b in _generated(one)]
    impact = Impact(
        kl=float(np.mean(divergences)) if divergences else None,
        top1_agreement=float(np.mean(same)) if same else None,
        max_kl=kl_limit(outcome.case.options.max_kl),
    )
    verdict, sentence, causes = words.verdict(outcome, findings, impact)
    trusted = outcome.trusted or outcome.server
    of_trusted = (
        side_report(trusted.source) if isinstance(trusted, Model) else _server(outcome.case.a, trusted)
    )
    a, b = words.in_order(outcome, of_trusted, _server(outcome.case.b, outcome.server))
    return Report(
        verdict=verdict,
        summary=sentence,
        error=error_of(verdict, sentence),
        first=findings[0] if findings else None,
        causes=causes,
        findings=findings,
        impact=impact,
        coverage=Coverage(
            depth="logprobs" if words.has_logprobs(outcome) else "tokens", replies=words.checks(outcome)
        ),
        not_checked=notes.not_checked(outcome),
        warnings=notes.warnings(outcome),
        differences=_differences(a.settings, b.settings),
        sides=Sides(a=a, b=b),
        requests=requests,
        hardware=hardware(),
    )


def _generated(one: Followed) -> list[tuple[Choice, Choice]]:
    return list(zip(one.expected, one.listed))[one.scored :]


def _server(side: Side, server: ServerDescription) -> SideReport:
    loaded = {
        "engine": side.settings["engine"],
        "server": is_server(side) and server.kind,
        "served_model": server.model,
        "dtype": server.rounding and server.rounding.name,
    }
    return SideReport(
        settings=redact(side.settings),
        versions=server.versions,
        loaded={key: value for key, value in loaded.items() if value},
    )


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    """Only between two servers: an engine and a server have no setting in common."""
    keys = {**a, **b} if a.get("engine") == b.get("engine") else {}
    return [
        Difference(kind="setting", key=key, a=a.get(key), b=b.get(key))
        for key in keys
        if a.get(key) != b.get(key)
    ]


def _request(outcome: ServedOutcome, number: int, followed: Followed | None) -> RequestReport:
    trusted, server = (_generation(outcome, answered) for answered in outcome.answers[number])
    steps, parting = [], None
    for step, (expected, listed) in enumerate(_generated(followed) if followed else ()):
        if not isinstance(listed.token, int):
            break
        a, b = words.in_order(outcome, expected, listed)
        piece = (
            server.pieces[step]
            if server.tokens[step : step + 1] == [listed.token] and server.pieces
            else None
        )
        steps.append(
            Step(
                token=listed.token,
                piece=piece,
                a=a.top.get(listed.token),
                b=b.top.get(listed.token),
                kl=listed_kl(a, b),
            )
        )
        if parting is None and expected.token != listed.token and trusted.token_ids == server.token_ids:
            margin = _margin(a, b)
            parting = Parting(
                step=step,
                margin=margin,
                near_tie=not outcome.findings and margin is not None and margin <= WIDEST_TIE,
            )
    a_side, b_side = words.in_order(outcome, trusted, server)
    prompt = outcome.prompts[number]
    return RequestReport(
        token_ids=trusted.token_ids or server.token_ids,
        a=a_side,
        b=b_side,
        steps=steps,
        parting=parting,
        batch=prompt.batch,
        series=prompt.series,
    )


def _margin(a: Choice, b: Choice) -> float | None:
    """How much A prefers its own token to B's, if it lists both."""
    if a.token is None or b.token is None or a.token not in a.top or b.token not in a.top:
        return None
    return a.top[a.token] - a.top[b.token]


def _generation(outcome: ServedOutcome, answered: Answered) -> Generation:
    reply, ids = answered.reply, list(answered.ids or ())

    def pieces_of(tokens: Sequence[int]) -> list[str]:
        return outcome.trusted.pieces(tokens) if tokens and isinstance(outcome.trusted, Model) else []

    if not isinstance(reply, Reply):
        return generation_of(reply, ids)
    tokens = [token for token in reply.tokens if isinstance(token, int)]
    pieces = pieces_of(tokens) or [choice.piece for choice in reply.choices]
    pieces = pieces if any(pieces) else []
    return Generation(
        text=reply.text or "".join(pieces) or None,
        tokens=tokens,
        logprobs=[None if choice.token is None else choice.top.get(choice.token) for choice in reply.choices],
        pieces=pieces,
        token_ids=ids,
        prompt_pieces=pieces_of(ids),
    )


def _placed(outcome: ServedOutcome, finding: Finding, request: RequestReport) -> Finding:
    """With its token, and the server's letter."""
    server = request.a if outcome.swapped else request.b
    pieces = [*server.prompt_pieces, *server.pieces] if server.prompt_pieces else []
    known = finding.position is not None and 0 <= finding.position < len(pieces)
    side = "a" if outcome.swapped and finding.side == "b" else finding.side
    return finding.model_copy(
        update={"side": side, "token": pieces[finding.position or 0] if known else None}
    )
