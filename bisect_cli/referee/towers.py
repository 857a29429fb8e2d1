"""Walks the towers of both sides: their weights, then their points in order of execution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bisect_cli.case.types import Options
from bisect_cli.judge import towers
from bisect_cli.judge.drift import Jumps
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.patches import patches_of
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.results import SIDES, Finding, Letter, Names
from bisect_cli.judge.rows import Compared
from bisect_cli.judge.towers import Measurement, TowerEvidence
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.referee.examine import plain_rule
from bisect_cli.referee.interface import Referee
from bisect_cli.referee.tower_weights import TowerWeights, check_tower_weights, tower_fingerprints
from bisect_hooks.core.formats import coarsest, roundoff
from bisect_hooks.core.names import TOWER, matches
from bisect_hooks.core.tap import read_through_alias
from bisect_hooks.core.towers import CROSS_CACHE, INPUTS, tower_site
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Site


class TowerExamination:
    """For all the passes of one comparison, so that the weights are checked only once."""

    def __init__(self, passes: Passes, options: Options) -> None:
        self._passes, self._options = passes, options
        self._weights: TowerWeights | None = None

    def look(self, traces: Traces, lines: Sequence[Line], referee: Referee) -> TowerEvidence:
        ran = [line for line in lines if any(_ran_towers(traces.of(side), line) for side in SIDES)]
        if not ran:
            return TowerEvidence()
        options, weights = self._options, self._checked_weights(traces, referee)
        evidence = TowerEvidence()
        evidence.add(weights.evidence)
        plain = plain_rule(options)
        for line in ran:
            measured = {side: [] if plain else referee.tower_measurements(side, line) for side in SIDES}
            if measured["b"]:
                faults = _replayed(traces, line, measured, weights.owners, evidence)
            else:
                faults = _side_by_side(traces, line, options, evidence)
            for fault in (*faults, *_cross_caches(traces, line)):
                found = fault.finding
                if patterns := _fitting(options.ignore, found):
                    evidence.ignored |= patterns
                elif found.side is None and found.method == "replay":
                    evidence.shared.append(fault)
                else:
                    evidence.faults.append(fault)
        for pattern in options.ignore:
            if any(towers.is_named([pattern], point) for point in evidence.compared.values()):
                evidence.ignored.add(pattern)
        evidence.faults, evidence.shared = towers.merged(evidence.faults), towers.merged(evidence.shared)
        return evidence

    def _checked_weights(self, traces: Traces, referee: Referee) -> TowerWeights:
        prints, known = tower_fingerprints(traces), self._weights
        if known is None or known.referee is not referee or known.fingerprints != prints:
            known = self._weights = check_tower_weights(self._passes, prints, referee, self._options)
        return known


def _fitting(patterns: Sequence[str], found: Finding) -> set[str]:
    names = found.tensor, found.module or ""
    return {pattern for pattern in patterns for name in names if matches([pattern], found.layer, name)}


def _points(trace: Trace, line: Line) -> list[str]:
    names = trace.points(line.request, line.sequence)
    return [name for name in names if not name.startswith(INPUTS) and not name.endswith(CROSS_CACHE)]


def _ran_towers(trace: Trace, line: Line) -> bool:
    hidden = trace.manifest.description.tower_format and any(trace.request(line.request).media)
    return bool(hidden or _points(trace, line))


def _between(traces: Traces, line: Line, name: str) -> Compared | None:
    site = tower_site(line.request, line.sequence, name)
    return towers.side_by_side(name, *(read_through_alias(traces.of(side), site) for side in SIDES))


def _replayed(
    traces: Traces,
    line: Line,
    measured: dict[Letter, list[Measurement]],
    wrong_weights: dict[Letter, set[str]],
    evidence: TowerEvidence,
) -> list[Fault]:
    failures = {side: list(towers.own_failures(measured[side], wrong_weights[side])) for side in SIDES}
    names = [each.point.name for each in (*measured["b"], *measured["a"])]
    alike = {each.point.name for each in failures["a"] if _are_level(traces, line, each, measured["b"])}
    evidence.spans |= {k: each.point.span for k in SIDES for each in measured[k] if each.point.span}
    for each in measured["b"]:
        evidence.compared[each.point.name] = each.point
        evidence.sampled |= each.point.sampled
    _look_at_other_tiles(traces, line, measured["b"], evidence)
    faults, pictured = [], False
    for each, side in sorted(
        towers.blame(failures, alike), key=lambda blamed: names.index(blamed[0].point.name)
    ):
        fault = _named(
            towers.tower_fault(each, line.number, side, names.index(each.point.name)), traces, each
        )
        if side and not pictured and not each.point.span:
            patches, pictured = patches_of(traces.a if side == "a" else traces.b, line, each), True
            fault = replace(fault, finding=fault.finding.model_copy(update={"patches": patches}))
        faults.append(fault)
    return faults


def _are_level(traces: Traces, line: Line, in_a: Measurement, of_b: Sequence[Measurement]) -> bool:
    """Whether B is off from the referee as A is, or so coarse that A's error is within its rounding."""
    in_b = next((each for each in of_b if each.point.name == in_a.point.name), None)
    between = _between(traces, line, in_a.point.name)
    if in_b is not None and in_a.point.span:
        site = Site(line.request, line.sequence, 0, None, "embed")
        between = towers.side_by_side("embed", *(read_through_alias(traces.of(side), site) for side in SIDES))
    if in_b is None or between is None:
        return False
    error, apart = np.nanmax(in_a.errors), np.nanmax(between.errors, initial=0)
    if in_b.compared is None:
        return bool(error <= np.nanmedian(in_b.allowances))
    return bool(np.isfinite(error) and apart <= max(error / 4, 2 * np.nanmedian(in_b.allowances)))


def _look_at_other_tiles(
    traces: Traces, line: Line, of_b: Sequence[Measurement], evidence: TowerEvidence
) -> None:
    """Where a point is kept whole after layers of which only some tiles were, the sides can be compared in all."""
    for each in of_b:
        unknown = np.isnan(each.errors)
        if unknown.any() and not unknown.all() and (drift := _between(traces, line, each.point.name)):
            evidence.other_tiles = True
            tile = towers.suspect_tile(drift, each.positions[~unknown], drift.format)
            if tile is not None:
                evidence.suspect_tiles.add(tile)
            return


def _side_by_side(traces: Traces, line: Line, options: Options, evidence: TowerEvidence) -> list[Fault]:
    """With no replay: the first point at which the sides part, by the user's rule or else by a jump."""
    plain = plain_rule(options)
    rule = plain or Jumps(coarsest(traces.of(side).manifest.description.dtype for side in SIDES))
    origins, compared = traces.b.manifest.description.origins, False
    for rank, name in enumerate(_points(traces.b, line)):
        if (between := _between(traces, line, name)) is None:
            continue
        between, compared = rule.apply(between), True
        point = towers.point_by_its_name(name, origins[name].module if name in origins else None)
        evidence.compared[name] = point
        if between.failing.any() and not towers.is_named(options.ignore, point):
            each = Measurement(point, between.positions, between.errors, between.allowances, between)
            fault = towers.tower_fault(each, line.number, None, rank, "fixed" if plain else "drift")
            return [_named(fault, traces, each)]
    evidence.unjudged |= not compared
    return []


def _named(fault: Fault, traces: Traces, measured: Measurement) -> Fault:
    origins = {side: traces.of(side).manifest.description.origins.get(measured.point.name) for side in SIDES}
    names = Names(**{side: origin.name for side, origin in origins.items() if origin})
    sources = Names(**{side: origin.source for side, origin in origins.items() if origin})
    return replace(fault, finding=fault.finding.model_copy(update={"names": names, "sources": sources}))


def _cross_caches(traces: Traces, line: Line) -> Iterator[Fault]:
    """A cache that only rounds what it is given, or that both sides spoil alike, is left to the replay."""
    changed = {
        side: [
            name for name in traces.of(side).points(line.request, line.sequence) if name.endswith(CROSS_CACHE)
        ]
        for side in SIDES
    }
    for side, other in (SIDES, SIDES[::-1]):
        trace = traces.of(side)
        for name in (name for name in changed[side] if name not in changed[other]):
            rows = trace.read(tower_site(line.request, line.sequence, name))
            module = name.removeprefix(TOWER).removesuffix(CROSS_CACHE)
            found = rows and towers.changed_cross_cache(
                module, rows.values[0], line.number, side, len(line.prompt)
            )
            if not found or "quant" in str(trace.manifest.settings.get("cache")):
                continue
            if not found.error or found.error > 2 * roundoff(trace.manifest.description.dtype):
                yield Fault(found)
