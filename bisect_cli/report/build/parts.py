"""The parts of a report that every kind of comparison fills in alike."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence

from bisect_cli.case.fields import unused_notes
from bisect_cli.case.types import Prompt
from bisect_cli.judge.results import Note, Verdict
from bisect_cli.recording.sources import Source
from bisect_cli.report.model import Error, Generation, SideReport
from bisect_hooks.core.types import Output


def hardware() -> str:
    return f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"


def side_report(source: Source) -> SideReport:
    description = source.description
    return SideReport(
        settings=dict(source.settings),
        versions=description.versions,
        loaded={"engine": description.engine, "dtype": description.dtype, **description.settings},
        device=description.device,
        trace=None if source.live else str(source.side.trace),
    )


def error_of(verdict: Verdict, summary: str) -> Error | None:
    return Error(message=summary.removeprefix("NO VERDICT: ")) if verdict == "inconclusive" else None


def generation_of(output: Output, prompt: Sequence[int]) -> Generation:
    return Generation(
        text=output.text,
        tokens=list(output.tokens),
        logprobs=list(output.logprobs),
        pieces=list(output.pieces),
        token_ids=list(prompt),
        prompt_pieces=list(output.prompt_pieces),
    )


def unused_fields(prompts: Sequence[Prompt]) -> list[Note]:
    return [Note(kind=kind, message=message) for kind, message in unused_notes(prompts)]
