"""The course of a search: settings or ranges, then precision, then the input, then checks of what was found."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from bisect_cli.case.secrets import redact
from bisect_cli.case.types import Case
from bisect_cli.judge.results import Note
from bisect_cli.report.model import Boundary, Report, Search
from bisect_cli.report.text import listed
from bisect_cli.searching import lines, modules, moves, precision, sentences
from bisect_cli.searching.axes import LENGTH, STEPS, Axis
from bisect_cli.searching.least_input import least_input
from bisect_cli.searching.lines import Edge, Line, is_number
from bisect_cli.searching.releases import releases
from bisect_cli.searching.results import AGREE, SAME, SKIPPED, Result
from bisect_cli.searching.settings import Changes, SettingsSearch
from bisect_cli.searching.trials import Trials

# Twelve settings with one guilty over 4,096 values take 20 runs, and the input and the repeat mostly 2 to 5.
# Looking for a second boundary gets what is left of this many; a search that is longer anyway looks in full.
USUAL_RUNS = 25
DOUBTS = 4


class Course:
    def __init__(self, case: Case, trials: Trials, ids: Sequence[int] = ()) -> None:
        """`ids` are the tokens of the user's last prompt, for a range of lengths."""
        self.case, self._trials, self._ids = case, trials, ids  # the case is the smallest so far
        self._settings: dict[str, Boundary] = {}
        self._versions: dict[str, Boundary] = {}
        self._edges: list[tuple[str, Edge, Callable[[Any], Case | None]]] = []
        self._summary: list[str] = []
        self._notes: list[Note] = []
        self._kept: list[str] = []
        self._kl_kept: float | None = None

    def run(self, axes: Sequence[Axis]) -> Report:
        trials, given = self._trials, self.case
        if axes:
            self._sweep(axes)
        elif trials.ask(given, {}) == SAME:
            self._find_settings()
        elif trials.report(given).verdict == "agree":
            self._summary.append(
                "The sides agree, so there is no fault to search for. --range tries other values."
            )
        report = trials.report(self.case)
        if trials.sought is not None:
            self._find_precision(self.case if axes else given)
            if not any(axis.key in (LENGTH, STEPS) for axis in axes):
                self.case, said = least_input(self.case, trials)
                self._summary += said
            self._doubt_edges()
            report = trials.again(self.case) or trials.report(self.case)
        fault = trials.fault_in(report)
        notes = [sentences.not_first(fault)] if fault and fault != report.first else []
        notes += [sentences.NOT_REPEATABLE] if trials.unsteady else []
        notes += [sentences.A_IS_WRONG] if fault and fault.side == "a" else []
        search = Search(
            fault=fault,
            settings=self._settings,
            versions=self._versions,
            keep_float32=self._kept,
            kl_in_float32=self._kl_kept,
            runs=len(trials.log),
            summary=self._summary,
            trials=trials.log,
            notes=notes + self._notes,
        )
        return report.model_copy(update={"search": search})

    def _ask(self, case: Case | None, changed: Mapping[str, Any]) -> Result:
        """A side with A's own settings is the good end, and needs no run."""
        if case is None:
            return SKIPPED
        return AGREE if case.a.settings == case.b.settings else self._trials.ask(case, changed)

    def _find_settings(self) -> None:
        case, sides = self.case, self._trials.report(self.case).sides
        if case.a.trace:
            message = "A is a trace, whose settings are never obeyed. Give a model as A, or use --range."
            self._notes.append(Note(kind="trace", message=message))
            return
        bad = moves.differences(case)
        if not bad:
            return
        good = {key: moves.as_number(key, case.a.settings.get(key, sides.a.loaded.get(key))) for key in bad}
        found = SettingsSearch(good, bad, lambda changes: self._ask(moves.from_a(case, changes), changes))
        for number, trigger in enumerate(found.triggers):
            self._summary.append(sentences.trigger(trigger, number == 0, len(bad) > len(trigger.changes)))
            for key, value in trigger.changes.items():
                if key in trigger.edges:
                    self._add_edge(key, trigger.edges[key], _varying(case, trigger.changes, key))
                elif key in trigger.blamed:
                    was, now = (redact({key: end})[key] for end in (good[key], value))
                    self._settings[key] = Boundary(good=was, bad=now)
                    if is_number(value) and good[key] is None:
                        message = f"A leaves {key} unset, so its boundary was not looked for."
                        self._notes.append(
                            Note(kind="unset", message=message, rerun_with=f"--range {key}=1..{value}")
                        )
        blamed = {key for trigger in found.triggers for key in trigger.changes}
        if undecided := [key for key in found.undecided if key not in blamed]:
            message = f"B's {listed(undecided, 8)} could not run with the other settings as in A, and may matter too."
            self._notes.append(Note(kind="skipped", message=message))
        self.case = moves.from_a(case, found.triggers[0].changes) or case

    def _sweep(self, axes: Sequence[Axis]) -> None:
        """Each in turn, with the others at their bad ends."""
        for axis in axes:
            self.case = moves.moved(moves.trusting_good_release(self.case, axis), axis, axis.end, self._ids)
        for axis in axes:
            self._sweep_one(axis)

    def _sweep_one(self, axis: Axis) -> None:
        case, of_input = self.case, axis.key in (LENGTH, STEPS) and not axis.package

        def at(value: Any) -> Case:
            return moves.moved(case, axis, value, self._ids)

        def ask(value: Any) -> Result:
            return (self._trials.ask if of_input else self._ask)(at(value), {axis.key: value})

        if axis.package:
            line = Line(lines.listed(releases(axis.key, axis.start, axis.end, case.b.settings)), ask)
        else:
            line = Line(lines.numbers(axis.start, axis.end), ask)
        if edge := line.sweep():
            self._add_edge(axis.key, edge, at, axis.package)
            if axis.package:
                self._summary.append(sentences.release(axis.key, edge))
            else:
                self._summary.append(f"Wrong as soon as {sentences.passes(axis.key, edge)}.")
            self.case = at(edge.bad)
            return
        self._summary.append(sentences.no_edge(axis.key, line))
        ran = [at(line.scale.value(place)) for place, result in line.seen.items() if result != SKIPPED]
        ran = [each for each in ran if of_input or each.a.settings != each.b.settings]
        self.case = ran[0] if ran else case
        self._trials.ask(self.case, {})

    def _add_edge(
        self, key: str, edge: Edge, at: Callable[[Any], Case | None], package: bool = False
    ) -> None:
        (self._versions if package else self._settings)[key] = Boundary(good=edge.good, bad=edge.bad)
        self._edges.append((key, edge, at))

    def _find_precision(self, case: Case) -> None:
        """On the user's own input, since that is what the answer has to heal."""
        report, settings = self._trials.report(case), case.b.settings
        if not {"overflow", "precision"} & {cause.kind for cause in report.causes}:
            return
        before = settings.get("keep_float32", "").replace(",", " ").split()
        if settings.get("engine") == "jax":
            self._find_operations(case, report, before)
        elif settings.get("engine") == "torch":
            self._find_modules(case, report, before)

    def _find_modules(self, case: Case, report: Report, before: Sequence[str]) -> None:
        def ask(kept: Sequence[str], whole: bool) -> Report | None:
            value = ",".join([*before, *kept])
            trial = moves.with_setting(case, "keep_float32", value) if kept else case
            if self._trials.ask(trial, {"keep_float32": value}) == SKIPPED:
                return None
            return self._trials.again(trial) if whole else self._trials.report(trial)

        kept = modules.modules_in_float32(report, ask)
        if kept is None:
            self._summary.append("No modules were found that heal B when they are kept in float32.")
            return
        self._kept, self._kl_kept = [*before, *kept.modules], kept.report.impact.kl
        self._summary.append(sentences.kept_modules(kept, self._kept))

    def _find_operations(self, case: Case, report: Report, before: Sequence[str]) -> None:
        layers = report.coverage.layers
        skipped = False

        def ask(operations: Sequence[precision.Operation]) -> Report | None:
            nonlocal skipped
            value = ",".join([*before, *precision.patterns(operations, layers)])
            trial = moves.with_setting(case, "keep_float32", value)
            if self._trials.ask(trial, {"keep_float32": value}) == SKIPPED:
                skipped = True
                return None
            return self._trials.report(trial)

        kept = precision.fewest_in_float32(report, layers, ask)
        if kept is None:
            self._summary.append(
                "No operations were found to keep in float32, but not every trial could run."
                if skipped
                else "The sides still diverge with every operation in float32."
            )
            return
        self._kept = [*before, *precision.patterns(kept.operations, layers)]
        healed = ask(kept.operations)
        self._kl_kept = healed.impact.kl if healed else None
        fewest = kept.fewest and not skipped
        self._summary.append(sentences.kept_operations(len(kept.operations), fewest, self._kept))

    def _doubt_edges(self) -> None:
        spare = USUAL_RUNS - 1 - len(self._trials.log)
        each = [[(edge, place) for place in dict.fromkeys(edge.doubts())] for _, edge, _ in self._edges]
        in_turn = filter(None, chain.from_iterable(zip_longest(*each)))
        for edge, place in islice(in_turn, min(spare, DOUBTS) if spare >= 0 else DOUBTS):
            edge.line.at(place)
        for key, edge, at in self._edges:
            for place in edge.strays()[:1]:  # a second boundary, or chance?
                value = edge.line.scale.value(place)
                if (case := at(value)) and self._trials.knows(case):
                    self._trials.again(case)
            self._notes += sentences.edge_notes(key, edge)


def _varying(case: Case, changes: Changes, key: str) -> Callable[[Any], Case | None]:
    return lambda value: moves.from_a(case, {**changes, key: value})
