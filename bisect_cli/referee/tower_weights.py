"""The weights of both sides' towers, against the referee's."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_cli.case.types import Options
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.results import SIDES, Letter
from bisect_cli.judge.towers import TowerEvidence, is_named, place_of_point, point_by_its_name
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.referee.examine import add_weight_fault, plain_rule, wrong_weights
from bisect_cli.referee.interface import Fingerprints, Referee
from bisect_hooks.core.names import TOWER


@dataclass(frozen=True)
class TowerWeights:
    referee: Referee
    fingerprints: Fingerprints
    evidence: TowerEvidence
    owners: dict[Letter, set[str]]  # by side, the modules that own a wrong weight


def tower_fingerprints(traces: Traces) -> Fingerprints:
    return {
        side: {
            name: held for name, held in traces.of(side).manifest.weights.items() if name.startswith(TOWER)
        }
        for side in SIDES
    }


def check_tower_weights(
    passes: Passes, prints: Fingerprints, referee: Referee, options: Options
) -> TowerWeights:
    plain = plain_rule(options)
    truth = referee.true_weights(None, TOWER, prints, plain is None)
    weights = {side: truth.examine(side, passes.source(side), prints[side], None) for side in SIDES}
    evidence = TowerEvidence(weights=len(weights["b"].distances))
    owners: dict[Letter, set[str]] = {"a": set(), "b": set()}
    for name, side in wrong_weights(weights, plain, options.ignore, None).items():
        found = Evidence()
        add_weight_fault(found, referee, truth, weights, name, side)
        [fault] = (found.shared if side is None else found.faults).ordered()
        module = name.removeprefix(TOWER).rpartition(".")[0]
        point = point_by_its_name(name.removesuffix(".weight"), module)
        tower, tensor = place_of_point(point)
        update = {"layer": point.layer, "tensor": tensor, "module": module or None, "tower": tower}
        # Negative, so that all weights come before the first point.
        rank = list(prints["a" if side == "a" else "b"]).index(name) - len(prints["a"]) - len(prints["b"])
        fault = Fault(fault.finding.model_copy(update=update), fault.context, rank, in_tower=True)
        if patterns := {pattern for pattern in options.ignore if is_named([pattern], point)}:
            evidence.ignored |= patterns
        elif side is None:
            evidence.shared.append(fault)
        else:
            evidence.faults.append(fault)
        for letter in SIDES:
            if side in (letter, "both", None):
                owners[letter].add(module)
    return TowerWeights(referee, prints, evidence, owners)
