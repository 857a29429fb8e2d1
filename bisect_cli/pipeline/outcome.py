"""All that a comparison has found out, before it is put into words."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bisect_cli.case.types import Case
from bisect_cli.judge.faults import Fault
from bisect_cli.pipeline.evidence import Evidence
from bisect_cli.pipeline.examine import Pair
from bisect_cli.pipeline.passes import Passes, Traces
from bisect_cli.pipeline.referees import Referee
from bisect_cli.report.model import Note, Trial


@dataclass(frozen=True)
class Outcome:
    case: Case
    passes: Passes
    traces: Traces  # on the same tokens
    own: Traces  # each side left to itself
    pairs: Sequence[Pair]
    referee: Referee
    evidence: Evidence
    faults: Sequence[Fault]
    warnings: Sequence[Note]
    unseen_rows: Collection[int] = ()  # that a zoom wanted, and could not get
    confirmation: Sequence[Trial] = ()
