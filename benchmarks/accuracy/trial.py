"""A trial is a case with a known answer. To add a suite, put a file that yields trials in `suites/`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from bisect_cli.case.types import Case
from bisect_cli.judge.results import Finding
from bisect_cli.report.model import Report
from bisect_hooks.core.engine import Engine


@dataclass(frozen=True)
class Place:
    """Where one fault is."""

    stages: Collection[str]
    layer: int | None
    tensors: Collection[str] | None  # None accepts any
    positions: Collection[int] | None = None  # the rows that it spoils; None accepts any
    causes: Collection[str] = ()  # the right kinds
    onset: int | None = None  # the first row that it clearly spoils, for a fault that grows
    modules: Collection[str] | None = None

    def holds(self, found: Finding) -> bool:
        where = found.stage in self.stages and found.layer == self.layer
        where = where and (self.tensors is None or found.tensor in self.tensors)
        where = where and (self.modules is None or (found.module in self.modules and found.side == "b"))
        where = where and found.side != "a"  # every fault is B's
        return where and (
            self.positions is None or found.stage == "weights" or found.position in self.positions
        )


@dataclass(frozen=True)
class Truth:
    """With no fault, the pair is healthy and must agree."""

    faults: tuple[tuple[Place, ...], ...] = ()  # for each fault, the places that are right
    counts: bool = True  # False: the fault is within three times the healthy twin's error, and may pass
    excess: float | None = None  # the fault's error over the healthy twin's, where that was measured
    may_round_apart: bool = False  # a healthy pair may diverge, as long as nothing is blamed


HEALTHY = Truth()


def fault_at(*places: Place) -> Truth:
    return Truth((places,))


@dataclass(frozen=True)
class Trial:
    name: str
    kind: str  # the row of the table
    case: Case
    truth: Truth | Callable[[], Truth] = HEALTHY  # a function is asked after the run
    format: str = "float32"  # B's
    size: float | None = None  # of the fault, in its kind's own measure
    tamper: Callable[[Engine], Engine] | None = None  # wraps B's engine, which must run in this process
    baselines: bool = True  # they need A's model to be a checkpoint that transformers loads
    judged: bool = True  # False: only the KL of each prompt is measured
    scorer: Callable[[Result, Report], Result] | None = None  # for an answer that `truth` cannot express
    confirming: bool = False  # also do what a search's trials leave out, such as finding the line
    runner: Callable[[Any, Case], Report] | None = (
        None  # given the pool, it takes the place of one comparison
    )
    healthy: Case | None = None  # the same without the fault, to measure its size by


@dataclass(frozen=True)
class Result:
    suite: str
    name: str
    kind: str
    format: str
    size: float | None = None
    faulty: bool = False
    counts: bool = True
    excess: float | None = None
    verdict: str = "inconclusive"
    right: bool = False  # the verdict, and the place of every fault
    late: bool = False  # the place is right, but an earlier row was clearly spoiled too
    cause: str = "none"  # right, wrong or none
    extra: int = 0  # findings beside the faults that were made
    outcome: str = ""  # in a suite's own words
    side_named: bool = False
    said: str = ""
    referee: str | None = None
    baselines: dict[str, list[float]] = field(default_factory=dict)  # by variant, the limits that are right
    narrowest: str = ""  # of B's number formats; the baselines get a setting for each
    kl: tuple[float, ...] = ()
    seconds: float = 0.0
