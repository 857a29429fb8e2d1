"""Pairs the operations of an exported encoder with a tower's modules: by what names are left, else by weights."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence

from bisect_cli.judge.weights import compare_fingerprints
from bisect_cli.referee.interface import Referee
from bisect_hooks.core.names import TOWER
from bisect_hooks.core.renaming import Renaming
from bisect_hooks.core.sketch import fingerprint
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Fingerprint, Operation

CLEAR = 0.5  # the partner's distance, over that of the next weight
FURTHEST = 0.5  # whatever the format: two unrelated weights are 1.4 apart

Prints = Mapping[str, Fingerprint]
Modules = dict[Operation, str]  # each one's partner, as `tower:PATH`


def match_towers(own: Trace, other: Trace, referee: Referee) -> Renaming:
    """With the referee's modules. Where there is no referee, with those of `other`."""
    operations, held = own.manifest.description.operations, own.manifest.weights
    if not operations or own.manifest.description.engine == "reference":
        return Renaming()
    due = _standard(other, referee)
    if not due:
        return Renaming()
    modules = _by_path(operations, [key.removesuffix(".weight") for key in due if key.endswith(".weight")])
    for kind in ("weight", "bias"):
        free = {
            key: each for key, each in due.items() if key.removesuffix(f".{kind}") not in modules.values()
        }
        modules |= _by_values([op for op in operations if op not in modules], held, free, kind)
    modules |= _by_neighbours(operations, modules, held, due)

    renaming, calls = Renaming(), Counter[str]()
    for operation in operations:
        module = modules.get(operation, "")
        calls[module] += 1
        call = f":call{calls[module]}" if calls[module] > 1 else ""
        for name, part in ((operation.input, ":input"), (operation.output, "")):
            if name:
                renaming.tensors[name] = module and module + part + call
        for key in operation.weights:
            partner = f"{module}.{key.rpartition('.')[2]}"
            is_comparable = partner in due and not call and not _is_stored_otherwise(held[key], due[partner])
            renaming.weights[key] = partner if is_comparable else ""
    return renaming


def _standard(other: Trace, referee: Referee) -> Prints:
    """The other side's fingerprints spare fetching the referee's weights, if it has the referee's names."""
    prints = {key: each for key, each in other.manifest.weights.items() if key.startswith(TOWER)}
    if referee.name is None or (prints and not other.manifest.description.operations):
        return prints
    keys = [key for operation in referee.operations(None) for key in operation.weights]
    return {key: fingerprint(weight) for key, weight in referee.weights(None, keys).items()}


def _by_path(operations: Sequence[Operation], modules: Sequence[str]) -> Modules:
    """An exporter may have wrapped the model, or taken its head off, so one path need only end with the other."""
    found = {}
    for operation in operations:
        for own in operation.spellings:
            paths = {module: f".{module.removeprefix(TOWER)}" for module in modules}
            alike = [m for m, path in paths.items() if f".{own}".endswith(path) or path.endswith(f".{own}")]
            if len(alike) == 1:
                found[operation] = alike[0]
    return found


def _by_values(operations: Sequence[Operation], held: Prints, due: Prints, kind: str) -> Modules:
    """Several operations are one module, called again, only if they read the very same constant."""
    found, constants = {}, dict[str, set[str]]()
    for operation in operations:
        for own in [held[key] for key in operation.weights if key.endswith(f".{kind}")]:
            if partner := _nearest(own, {key: each for key, each in due.items() if key.endswith(f".{kind}")}):
                found[operation] = partner.removesuffix(f".{kind}")
                constants.setdefault(found[operation], set()).add(own.name)
    return {operation: module for operation, module in found.items() if len(constants[module]) == 1}


def _nearest(own: Fingerprint, due: Prints) -> str | None:
    distances = {key: compare_fingerprints(each, own) for key, each in due.items() if each.shape == own.shape}
    ranked = sorted(distances, key=lambda key: distances[key].error)
    if not ranked or distances[ranked[0]].failing:
        return None
    limit = min([FURTHEST, *(CLEAR * distances[key].error for key in ranked[1:2])])
    return ranked[0] if distances[ranked[0]].error < limit else None


def _by_neighbours(operations: Sequence[Operation], modules: Modules, held: Prints, due: Prints) -> Modules:
    """A wrong matrix still has a partner, if it alone of its shape is left, and so is one module near its place."""
    lone = [op for op in operations if op not in modules and len(held[op.weights[0]].shape) > 1]
    shapes, found = Counter(held[op.weights[0]].shape for op in lone), {}
    for operation in lone:
        shape, place = held[operation.weights[0]].shape, operations.index(operation)
        near = [modules[op] for op in operations[max(place - 1, 0) : place + 2] if op in modules]
        free = {key.removesuffix(".weight") for key, each in due.items() if each.shape == shape}
        ranked = sorted(
            (max((len(os.path.commonprefix([module, other])) for other in near), default=0), module)
            for module in free - set(modules.values())
        )
        if shapes[shape] == 1 and ranked and (len(ranked) == 1 or ranked[-1][0] > ranked[-2][0]):
            found[operation] = ranked[-1][1]
    return found


def _is_stored_otherwise(own: Fingerprint, due: Fingerprint) -> bool:
    """The tensor that such a weight makes has to speak for it."""
    return own.shape != due.shape and own.shape == due.shape[::-1]
