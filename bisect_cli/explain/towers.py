"""The faults of towers, with their causes, and among those of the decoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bisect_cli.explain.differences import differences
from bisect_cli.explain.findings import MOST_EXPLAINED
from bisect_cli.judge.causes import explain
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.results import Finding
from bisect_cli.judge.towers import TowerEvidence
from bisect_cli.recording.passes import Passes
from bisect_hooks.core.names import TOWER


def with_tower_faults(faults: Sequence[Fault], towers: TowerEvidence, passes: Passes) -> list[Fault]:
    """`faults` are the decoder's. A module that both lists blame is named once."""
    if not towers.faults:
        return list(faults)
    differing = [] if passes.alone else differences(passes.a, passes.b, alone=False)
    weights = {fault.finding.module for fault in faults if fault.finding.stage == "weights"}
    unnamed = [fault for fault in towers.faults if fault.finding.module not in weights - {None}]
    own = []
    for index, fault in enumerate(unnamed):
        found = explain(fault, differing) if index < MOST_EXPLAINED else fault.finding
        causes = [
            cause.model_copy(update={"evidence": cause.evidence.replace(TOWER, "")}) for cause in found.causes
        ]
        update = {"causes": causes, "token": _token(found, passes) if fault.in_tower else None}
        own.append(replace(fault, finding=found.model_copy(update=update)))
    rest = [fault for fault in faults if not any(_accounts_for(each.finding, fault.finding) for each in own)]
    return sorted([*own, *rest], key=lambda fault: fault.order)


def _accounts_for(found: Finding, later: Finding) -> bool:
    if later.stage not in ("prefill", "decode"):
        return False
    same_module = found.module is not None and found.module == later.module
    return same_module or (found.error is None and found.stage == "prefill") or later.method == "drift"


def _token(found: Finding, passes: Passes) -> str | None:
    """Of a tower that reads one text, a row is a token."""
    line = next((line for line in passes.all.lines if line.number == found.request), None)
    source = next((source for source in (passes.a, passes.b) if source.live), None)
    if line is None or source is None or found.position is None or found.layer is None:
        return None
    request = next(request for request in passes.all.requests if request.index == line.request)
    ids = request.prompts[line.sequence]
    if any(request.media) or found.position >= len(ids):
        return None
    return next(iter(source.runner.pieces([ids[found.position]]) or ()), None)
