"""A comparison with a runtime in a worker, which is judged as a server is, in words that fit it."""

from __future__ import annotations

import re

from bisect_cli.case.command import command_line, quote
from bisect_cli.case.types import Case, Options, Side
from bisect_cli.explain.served_outcome import ServedOutcome
from bisect_cli.judge.results import Cause, Note
from bisect_cli.record.served import Model
from bisect_cli.report.model import Report
from bisect_hooks.core.releases import RELEASE

_OF_A_SERVER = ("layers", "load", "prefix_cache")  # kinds of note
_WARNINGS = (RELEASE, "swallowed")
# What is in quotes comes from the user or the model, and is left alone.
_SERVER = re.compile(r'"(?:\\.|[^"\\])*"|\b(?P<server>(?:[Tt]he|[Aa]) server)\b')


def for_runtime(report: Report, outcome: ServedOutcome) -> Report:
    name, engine = outcome.server.kind, outcome.case.b.settings["engine"]

    def reworded(text: str) -> str:
        text = text.replace(f"{name} server", engine)
        return _SERVER.sub(lambda found: name if found["server"] else found[0], text)

    def causes(old: list[Cause]) -> list[Cause]:
        return [
            one.model_copy(
                update={"evidence": reworded(one.evidence), "advice": one.advice and reworded(one.advice)}
            )
            for one in old
        ]

    def notes(old: list[Note]) -> list[Note]:
        return [one.model_copy(update={"message": reworded(one.message)}) for one in old]

    findings = [one.model_copy(update={"causes": causes(one.causes)}) for one in report.findings]
    left_out = [note for note in report.not_checked if note.kind not in _OF_A_SERVER + _WARNINGS]
    changes = {
        "summary": reworded(report.summary),
        "error": report.error and report.error.model_copy(update={"message": reworded(report.error.message)}),
        "first": findings[0] if findings else None,
        "causes": causes(report.causes),
        "findings": findings,
        "not_checked": [_layers(outcome), *notes(left_out)],
        "warnings": notes(
            [*report.warnings, *(note for note in report.not_checked if note.kind in _WARNINGS)]
        ),
    }
    return report.model_copy(update=changes)


def _layers(outcome: ServedOutcome) -> Note:
    """The same two sides, each runtime replaced by the engine that can watch its graph."""
    case, name = outcome.case, outcome.server.kind

    def watched(side: Side, inside: dict[str, object]) -> Side:
        kept = {
            key: value for key, value in side.settings.items() if key == "model" or key.startswith("env.")
        }
        return Side(side.name, {**inside, **kept})

    if not outcome.server.inside:
        return Note(
            kind="layers", message=f"The layers: {name} shows none, and no other engine reads this graph."
        )
    trusted = outcome.trusted or outcome.server
    a = case.a if isinstance(trusted, Model) or "url" in case.a.settings else watched(case.a, trusted.inside)
    sides = (a, watched(case.b, outcome.server.inside))[:: -1 if outcome.swapped else 1]
    looking = Case(sides[0], sides[1], case.prompts, Options(steps=case.options.steps), case.prompt_files)
    return Note(
        kind="layers",
        message=f"The layers: {name} shows none. To compare them: {quote(command_line(looking))}",
    )
