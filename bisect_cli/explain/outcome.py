"""All that a comparison has found out, before it is put into words."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bisect_cli.case.types import Case
from bisect_cli.explain.survey import Survey
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.results import Finding, Headroom, Note, Trial, Widening
from bisect_cli.judge.verdict import Decision
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.referee.interface import Referee


@dataclass(frozen=True)
class Outcome:
    case: Case
    passes: Passes
    traces: Traces  # on the same tokens
    survey: Survey  # of all requests, of which `pairs` may be few
    pairs: Sequence[Pair]
    referee: Referee
    evidence: Evidence
    faults: Sequence[Fault]
    decision: Decision
    warnings: Sequence[Note]
    unseen_rows: Collection[int] = ()  # that a zoom wanted, and could not get
    shared: Finding | None = None  # off from the referee, but no difference between the sides
    confirmation: Sequence[Trial] = ()
    costliest: Widening | None = None
    headroom: Sequence[Headroom] = ()  # of single operators
