"""All requests of a run, a few at a time, so that memory does not grow with their number.

Of many requests the logits of all are compared first, and only a few are kept for the full examination. The layers
of the others are examined too if the user asks, if a side is a recording, or to learn which of them share a fault.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_cli.case.types import Options
from bisect_cli.explain.examination import Examination, Look
from bisect_cli.judge.answers import Answer, answer_of
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.recorded import Line, Pair
from bisect_cli.judge.results import Finding, Letter
from bisect_cli.judge.stray_logit import stray_fault
from bisect_cli.recording import symptom, zoom
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.referee.examine import plain_rule
from bisect_hooks.core.names import matches
from bisect_hooks.core.types import Output, Tokens

SIFT_ABOVE = 8  # with more requests than this, the logits of all are compared first,
DUG = 4  # and then the layers of this many, the worst, and of the earliest that is nearly as bad
AT_ONCE = 16  # requests in one pass
AT_ONCE_IN_TURN = 256  # of logits alone, where each pass loads the models anew
ROWS_AT_ONCE = 2048  # positions in one pass whose layers are examined


@dataclass(frozen=True)
class Said:
    """A side left to itself."""

    prompt: Tokens
    output: Output


class Survey:
    """Everything here is by the request's number."""

    def __init__(self, passes: Passes, options: Options, in_turn: bool) -> None:
        self._passes, self._options, self._in_turn = passes, options, in_turn
        self.answers: dict[int, Answer] = {}
        self.said: dict[tuple[int, Letter], Said] = {}
        self.examined: set[int] = set()  # whose layers were
        self.failing: dict[int, int | None] = {}  # of those: the first position that is wrong

    def sift(self) -> None:
        """Of many requests, narrow the passes to those whose layers are most worth examining."""
        passes = self._passes
        if len(passes.all.requests) <= SIFT_ABOVE:
            return
        for part in self._parts("Comparing the logits", AT_ONCE_IN_TURN if self._in_turn else AT_ONCE):
            traces = part.record_logits()
            own = symptom.own_outputs(part, traces, needed=False, watched=False)
            for line in part.work.lines:
                self.take_answers(part.pairs(traces, lines=[line]))
                traces.a.release()
                traces.b.release()
            self.take_own(own, part.work.lines)
            part.discard(traces, own)

        def distance(line: Line) -> float:
            return self.answers[line.number].distance if line.number in self.answers else np.inf

        lines = passes.all.lines
        worst = sorted(lines, key=distance, reverse=True)[:DUG]
        earliest = next(line for line in lines if distance(line) >= distance(worst[0]) / 10)
        odd = [
            line
            for line in lines
            if (found := self.answers.get(line.number)) and (found.fault or found.stray)
        ]
        passes.work = passes.all.around([*worst, earliest, *odd[:1]])

    def examine_the_rest(self, look: Look, examination: Examination, after_fault: bool) -> bool:
        """Returns whether the passes now hold other requests, which need a closer look.

        `look` is at the requests chosen so far. With `after_fault`, a fault in it is looked for in all.
        """
        passes, pairs, evidence = self._passes, look.pairs, look.evidence
        if passes.work == passes.all or any(f.finding.stage == "weights" for f in evidence.faults.ordered()):
            return False  # a wrong weight is no one request's
        asked = self._options.rows == "all" or not (passes.a.live and passes.b.live)
        if not (asked or (after_fault and self._failures(pairs, evidence))):
            return False
        usual = min((_reach(evidence, sides) for sides in pairs), default=0)
        worth: dict[str, list[int]] = {"shared": [], "thin": [], "sketch": []}
        for part in self._parts("Checking the layers", AT_ONCE, ROWS_AT_ONCE):
            other = examination.look(part.record(), part)
            some, found = other.pairs, other.evidence
            self.take_evidence(some, found)
            worth["shared"] += [fault.finding.request for fault in found.shared.ordered()]
            worth["shared"] += [fault.finding.request for fault in found.towers.shared]
            for sides in some:
                if _reach(found, sides) < usual or found.towers.unjudged or found.towers.suspect_tiles:
                    worth["thin"].append(sides.b.line.number)
                if zoom.rows_worth_a_look([sides], Evidence(), first_round=True):
                    worth["sketch"].append(sides.b.line.number)
            part.discard(other.traces)
        numbers = {min(found) for found in (self.failing, *worth.values()) if found}
        if numbers <= {line.number for line in passes.work.lines}:
            return False
        more = [line for line in passes.all.lines if line.number in numbers]
        passes.work = passes.all.around([*passes.work.lines, *more])
        return True

    def take_answers(self, pairs: Sequence[Pair]) -> None:
        for sides in pairs:
            self.answers[sides.b.line.number] = answer_of(sides, self._options.ignore, self._passes.alone)

    def take_own(self, own: Traces, lines: Sequence[Line]) -> None:
        for line in lines:
            for side in ("a", "b"):
                trace = own.of(side)
                prompt = trace.request(line.request).prompts[line.sequence]
                self.said[line.number, side] = Said(prompt, trace.output(line.request, line.sequence))

    def take_evidence(self, pairs: Sequence[Pair], evidence: Evidence) -> None:
        self.examined |= {sides.b.line.number for sides in pairs}
        self.failing |= self._failures(pairs, evidence)

    def stray_logit(self, sides: Pair, evidence: Evidence) -> Finding | None:
        if plain_rule(self._options) or matches(self._options.ignore, None, "logits"):
            return None
        number = sides.b.line.number
        between = self.answers[number].stray if number in self.answers else None
        return stray_fault(sides, between, evidence.stray_logits.get(number, {}))

    def _failures(self, pairs: Sequence[Pair], evidence: Evidence) -> dict[int, int | None]:
        """A fault is listed once, at its earliest request. The others that have it show in their rows' errors."""
        found: dict[int, int | None] = {}
        for sides in pairs:
            number = sides.b.line.number
            rows = [
                tensor.positions[tensor.ratios > 1]
                for tensor in evidence.row_errors.get(number, ())
                if evidence.faults
            ]
            if any(map(len, rows)):
                found[number] = int(np.concatenate(rows).min())
            elif stray := self.stray_logit(sides, evidence):
                found[number] = stray.position
        for fault in evidence.towers.faults:
            found.setdefault(fault.finding.request, None)
        for fault in evidence.faults.ordered() or evidence.unexplained_drift.ordered():
            found.setdefault(fault.finding.request, fault.finding.position)
        return found

    def _parts(self, doing: str, requests: int, rows: float = np.inf) -> Iterator[Passes]:
        passes, done = self._passes, 0
        for work in passes.all.split(requests, rows):
            passes.progress(f"{doing} of {len(passes.all.lines):,} requests", done / len(passes.all.lines))
            yield passes.part(work)
            done += len(work.lines)


def _reach(evidence: Evidence, sides: Pair) -> float:
    """How many layers' outputs and logits were compared, for each step."""
    compared = evidence.compared.get(sides.b.line.number, {})
    return (
        sum(len(steps) for (_, tensor), steps in compared.items() if tensor in ("out", "logits"))
        / sides.b.steps
    )
