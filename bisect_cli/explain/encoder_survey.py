"""All requests to a model with no decoder, a few at a time, and what is kept of them."""

from __future__ import annotations

from bisect_cli.case.types import Options
from bisect_cli.explain.encoder_outputs import changed_by_watching, other_shape, output_of, unlike_inputs
from bisect_cli.explain.examination import matched_referee
from bisect_cli.explain.inputs import STAGE
from bisect_cli.judge.encoders import Result, result_of
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.results import Note
from bisect_cli.judge.towers import TowerEvidence
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.sources import Sources
from bisect_cli.referee.choice import prepared
from bisect_cli.referee.examine import plain_rule
from bisect_cli.referee.interface import Referee
from bisect_cli.referee.towers import TowerExamination
from bisect_hooks.core.names import matches
from bisect_hooks.core.types import Description


class EncoderSurvey:
    def __init__(self, sources: Sources, passes: Passes, options: Options) -> None:
        self._sources, self._options = sources, options
        self._towers = TowerExamination(passes, options)
        self.referee: Referee | None = None
        self.ran: tuple[Description, Description] | None = None  # A and B, as they last described themselves
        self.evidence = TowerEvidence()
        self.results: dict[int, Result] = {}  # by the request's number
        self.unlike_inputs: set[str] = set()  # those that may be why the outputs differ
        self.warnings: list[Note] = []

    def examine(self, part: Passes) -> None:
        traces = part.record()
        referee = self.referee or matched_referee(self._sources, part, traces, self._options)
        self.referee = referee if plain_rule(self._options) else prepared(referee, part, traces)
        lines = [line for line in part.work.lines if _has_same_prompt(traces, line)]
        found = self._towers.look(traces, lines, self.referee)
        self.ran = traces.a.manifest.description, traces.b.manifest.description
        for line in lines:
            self._compare_outputs(traces, line, found)
            self._compare_inputs(traces, line, found)
        for fault, note in changed_by_watching(part, traces, lines):
            if not found.faults:
                found.faults.append(fault)
            self.warnings = [note]
        self.evidence.add(found)
        part.discard(traces)

    def _compare_outputs(self, traces: Traces, line: Line, found: TowerEvidence) -> None:
        a, b = output_of(traces.a, line), output_of(traces.b, line)
        if a is None or b is None:
            return
        if a.values.shape == b.values.shape:
            self.results[line.number] = result_of(traces.a.manifest.description.gives, a.values, b.values)
        else:
            found.faults.append(other_shape(line))

    def _compare_inputs(self, traces: Traces, line: Line, found: TowerEvidence) -> None:
        for key in unlike_inputs(traces, line):
            patterns = {
                pattern
                for pattern in self._options.ignore
                if matches([pattern], None, STAGE) or matches([pattern], None, key)
            }
            found.ignored |= patterns
            if not patterns:
                self.unlike_inputs.add(key)


def _has_same_prompt(traces: Traces, line: Line) -> bool:
    prompts = (trace.request(line.request).sequences[line.sequence] for trace in (traces.a, traces.b))
    return all(prompt == line.prompt for prompt in prompts)
