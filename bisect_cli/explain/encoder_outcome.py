"""All that a comparison of a model with no decoder has found out, before it is put into words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bisect_cli.case.types import Case
from bisect_cli.judge.encoders import Result
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.results import Finding, Note
from bisect_cli.judge.towers import TowerEvidence
from bisect_cli.judge.verdict import Decision
from bisect_cli.recording.passes import Passes
from bisect_cli.referee.interface import Referee
from bisect_hooks.core.types import Description


@dataclass(frozen=True)
class EncoderOutcome:
    case: Case
    passes: Passes
    ran: tuple[Description, Description]  # A and B, as they described themselves after a run
    referee: Referee
    evidence: TowerEvidence
    results: Mapping[int, Result]  # by the request's number
    faults: Sequence[Fault]
    decision: Decision
    shared: Finding | None
    warnings: Sequence[Note]
