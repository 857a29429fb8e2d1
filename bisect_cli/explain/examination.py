"""Records the sides and has them judged, then again wherever a closer look is needed."""

from __future__ import annotations

import os
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from bisect_cli.case.types import Options
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.recorded import Pair
from bisect_cli.recording import zoom
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.related import require_common_weights
from bisect_cli.recording.sources import Sources
from bisect_cli.referee.choice import choose_referee, prepared
from bisect_cli.referee.examine import examine, plain_rule
from bisect_cli.referee.interface import Referee
from bisect_cli.referee.match import match
from bisect_cli.referee.match_towers import match_towers
from bisect_cli.referee.towers import TowerExamination


@dataclass(frozen=True)
class Look:
    """One recording of both sides, and what was found in it."""

    traces: Traces
    pairs: list[Pair]
    evidence: Evidence


def matched_referee(sources: Sources, passes: Passes, traces: Traces, options: Options) -> Referee:
    """From now on both sides go by its names."""
    require_common_weights(traces.a.manifest, traces.b.manifest)
    referee = choose_referee(sources, passes.a, passes.b, traces.a, options.referee)
    if passes.a.description.gives == "text":
        passes.a.rename(match(traces.a, referee), traces.a)
        passes.b.rename(match(traces.b, referee), traces.b)
    else:
        if referee.name:  # else B goes by A's names
            passes.a.rename(match_towers(traces.a, traces.b, referee), traces.a)
        passes.b.rename(match_towers(traces.b, traces.a, referee), traces.b)
    return referee


class Examination:
    def __init__(self, sources: Sources, passes: Passes, referee: Referee, options: Options) -> None:
        self._sources, self._passes, self._options = sources, passes, options
        self._towers = TowerExamination(passes, options)
        self.referee = referee  # nobody, once it turns out that it cannot replay the sides

    def look(self, traces: Traces, passes: Passes) -> Look:
        """`passes` may hold a part of the requests."""
        pairs, options = passes.pairs(traces), self._options
        if not pairs:
            return Look(traces, pairs, Evidence())
        if not plain_rule(options):
            self.referee = prepared(self.referee, passes, traces)
        self._sources.make_way()
        with few_blas_threads():
            evidence = examine(passes.a, passes.b, pairs, self.referee, options, passes.progress)
            lines = [sides.b.line for sides in pairs]
            evidence.towers = self._towers.look(traces, lines, self.referee)
        return Look(traces, pairs, evidence)

    def zoomed(self, look: Look) -> tuple[Look, set[int]]:
        """The look to go by, and the rows that were worth a closer one but could not be had."""
        passes, towers = self._passes, look.evidence.towers
        if towers.suspect_tiles and not towers.faults and passes.b.live:
            passes.tiles = towers.suspect_tiles
            look = self.look(passes.record(), passes)

        rows: set[int] = set()
        wanted = zoom.rows_worth_a_look(look.pairs, look.evidence, first_round=True)
        replayed = bool(self.referee.name) and not plain_rule(self._options)  # then B's rows need none of A's
        for _ in range(zoom.ROUNDS if passes.b.live and (passes.a.live or replayed) else 0):
            if not wanted:
                break
            rows |= wanted
            found = look.evidence
            both = bool(found.faults or found.shared or found.suspects.get("a"))
            closer = self.look(passes.record(also=rows, both=both), passes)
            if _has_faults(found) and not _has_faults(closer.evidence):
                break  # a fault that comes and goes: keep the run that showed it
            look = closer
            wanted = zoom.rows_worth_a_look(look.pairs, look.evidence, first_round=False) - rows
        if not passes.a.live and not look.evidence.faults:
            wanted |= rows  # B is right where the sketches part, so A may not be
        return look, wanted


def _has_faults(evidence: Evidence) -> bool:
    return bool(evidence.faults or evidence.towers.faults)


def few_blas_threads() -> threadpool_limits:
    """A replay is many small products, between which further threads mostly spin."""
    return threadpool_limits(max((os.cpu_count() or 1) // 4, 1), "blas")
