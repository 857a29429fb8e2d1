"""The fewest operations that must stay in float32 for the sides to agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bisect_cli.report.model import Report
from bisect_cli.searching.subsets import prune, smallest_set
from bisect_hooks.core.names import CACHES, IN_LAYER, OUTSIDE

Operation = tuple[int | None, str]  # layer and tensor
Ask = Callable[[Sequence[Operation]], Report | None]  # with these kept in float32; None if that cannot run

MOST_ROUNDS = 8  # of keeping what is found faulty, and looking again
MOST_DOUBTED = 16  # operations that were seen to fail are each left out once, if they are no more than this
MOST_TRIALS = 40  # for dropping layers, when no finding points the way


@dataclass(frozen=True)
class Kept:
    operations: Sequence[Operation]
    fewest: bool  # each was shown to be needed


def fewest_in_float32(report: Report, layers: int, ask: Ask) -> Kept | None:
    """None if the fault stays with every operation in float32. `ask` should remember its answers."""

    def heals(operations: Sequence[Operation]) -> bool:
        result = ask(sorted(operations, key=_order)) if operations else None
        return result is not None and result.verdict == "agree"

    if kept := _follow_findings(report, layers, ask):
        if len(kept) > MOST_DOUBTED:
            return Kept(kept, False)
        for operation in reversed(list(kept)):
            if heals(without := [other for other in kept if other != operation]):
                kept = without
        return Kept(kept, True)

    def everywhere(tensors: Sequence[str]) -> list[Operation]:
        return [(layer, name) for name in tensors for layer in ([None] if name in OUTSIDE else range(layers))]

    tensors = [name for name in (*IN_LAYER, *OUTSIDE) if name not in CACHES]
    if not heals(everywhere(tensors)):
        return None
    tensors = smallest_set(tensors, lambda some: heals(everywhere(some)))
    kept, fewest = prune(everywhere(tensors), heals, MOST_TRIALS)
    return Kept(sorted(kept, key=_order), fewest)


def patterns(operations: Sequence[Operation], layers: int) -> list[str]:
    """As `keep_float32` takes them."""
    whole = {name for _, name in operations if all((layer, name) in operations for layer in range(layers))}
    spelt = [
        name if layer is None else f"{'*' if name in whole else layer}.{name}" for layer, name in operations
    ]
    return list(dict.fromkeys(spelt))


def _follow_findings(report: Report | None, layers: int, ask: Ask) -> list[Operation] | None:
    kept: set[Operation] = set()
    rounds: list[str] = []
    while report is not None and report.verdict != "agree":
        found = {
            (layer, finding.tensor)
            for finding in report.findings
            for layer in (finding.layer, *finding.layers)
            if finding.tensor in (*IN_LAYER, *OUTSIDE) and finding.stage in ("prefill", "decode")
        }
        if report.first is None or found <= kept or len(rounds) == MOST_ROUNDS:
            return None
        rounds.append(report.first.tensor)
        moves_on_a_layer_at_a_time = rounds[-3:] == [report.first.tensor] * 3
        if moves_on_a_layer_at_a_time and report.first.layer is not None:
            found |= {(layer, report.first.tensor) for layer in range(report.first.layer, layers)}
        kept |= found
        report = ask(sorted(kept, key=_order))
    return None if report is None else sorted(kept, key=_order)


def _order(operation: Operation) -> tuple[float, int]:
    layer, name = operation
    if layer is None:
        return (-1 if name == "embed" else float("inf")), OUTSIDE.index(name)
    return layer, IN_LAYER.index(name)
