"""Which of a layer's failing points are faults of their own, once each point's module is known."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from bisect_cli.judge.rows import Compared
from bisect_hooks.core.names import BY_POSITION, STATES

_KEPT = (*BY_POSITION, *STATES)


def own_faults(failing: Mapping[str, Compared], modules: Mapping[str, str]) -> dict[str, Compared]:
    """One fault for each module. `failing` is in order of execution.

    A wrong state spoils what its module puts out from then on, and a wrong computation spoils the state that it
    leaves. Whichever shows first is the fault; in one and the same row, that is the state.
    """

    def onset(tensor: str) -> tuple[int, int, bool]:
        rows = failing[tensor]
        first = rows.first_failing()
        position = -1 if tensor in BY_POSITION else int(rows.positions[first])
        return int(rows.steps[first]), position, tensor not in _KEPT

    kept = {}
    for tensor, rows in failing.items():
        module = modules.get(tensor)
        alike = [other for other in failing if module and modules.get(other) == module] or [tensor]
        earliest = min(alike, key=onset)
        # Of points that are merely computed, the first in order of execution stands for the others.
        computed = [other for other in alike if other not in _KEPT and onset(other)[0] == onset(earliest)[0]]
        if tensor == (earliest if earliest in _KEPT else computed[0]):
            kept[tensor] = rows
    return kept


def made_by_weights(weights: Collection[str], modules: Mapping[str, str]) -> set[str]:
    """The tensors that these wrong weights, given by their paths, account for."""
    found = set()
    for weight in weights:
        owners = [module for module in modules.values() if weight.startswith(f"{module}.")]
        found |= {tensor for tensor, module in modules.items() if owners and module == max(owners, key=len)}
    return found
