"""Pairs a side's operations with the referee's modules by their weights, whatever either is called.

Activations play no part: after the first fault nothing would match.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bisect_cli.referee.interface import Referee
from bisect_hooks.core.distance import rms
from bisect_hooks.core.formats import coarsest, roundoff
from bisect_hooks.core.names import label
from bisect_hooks.core.renaming import Renaming
from bisect_hooks.core.sketch import extremes, joint_extremes
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Fingerprint, Operation, Weight

NEAR = 0.005  # the extremes of two unrelated weights are some 0.05 apart
CLEAR = 0.5  # the partner's distance, over that of the next weight
MOST_GROUPED = 12  # leftover matrices among which splits and fusions are sought
OWN = ":own"  # after a name of the side's that the referee has for something else

Pairs = dict[Operation, Operation]


def match(trace: Trace, referee: Referee) -> Renaming:
    """Empty for a side that declares no operations, and is read by name."""
    if trace.manifest.description.engine == "reference":
        return Renaming()
    by_layer: dict[int | None, list[Operation]] = {}
    for operation in trace.manifest.description.operations:
        by_layer.setdefault(operation.layer, []).append(operation)
    prints, recorded = trace.manifest.weights_by_layer(), trace.names()
    renaming, regrouped = Renaming(), set[str]()
    learned: dict[str, str] = {}  # what a weight was in earlier layers, which spares fetching the later ones
    for layer, own in by_layer.items():
        if not (theirs := referee.operations(layer)):
            continue
        held, pairs = prints.get(layer, {}), _by_name(own, theirs)
        weights = {key: other for pair in pairs.items() for key, other in _weights_by_name(*pair).items()}
        due = [key for operation in theirs for key in operation.weights]
        for key in held:
            other = learned.get(key, key)
            if key not in weights and other in due and other not in weights.values():
                weights[key] = other
        lone = {key: held[key] for op in own for key in op.weights if key in held and key not in weights}
        wanted = [key for key in due if key not in weights.values()]
        values = referee.weights(layer, wanted) if lone and wanted else {}
        values = {key: values[key] for key in wanted if key in values}
        found = _by_values(lone, values)
        learned |= found
        weights |= found
        lone = {key: each for key, each in lone.items() if key not in found}
        values = {key: each for key, each in values.items() if key not in found.values()}
        for parts, others in _regrouped(lone, values):
            regrouped |= set(others)
            lone = {key: each for key, each in lone.items() if key not in parts}
            values = {key: each for key, each in values.items() if key not in others}
        pairs |= _by_weights(own, theirs, weights | _by_size(lone, values), pairs)

        tensors = _tensor_names(own, pairs, {tensor for place, tensor in recorded if place == layer})
        displaced = {key: key + OWN for key in held if key not in weights and key in weights.values()}
        for table, names in ((renaming.tensors, tensors), (renaming.weights, weights | displaced)):
            table |= {label(layer, name): new for name, new in names.items() if new != name}
        referee.release()
    return replace(renaming, regrouped=tuple(sorted(regrouped)))


def _by_name(own: Sequence[Operation], theirs: Sequence[Operation]) -> Pairs:
    counts = Counter(operation.path for operation in theirs)
    free = {operation.path: operation for operation in theirs if counts[operation.path] == 1}
    pairs = {}
    for operation in own:
        if paths := [path for path in (operation.path, *operation.spellings) if path in free]:
            pairs[operation] = free.pop(paths[0])
    return pairs


def _weights_by_name(own: Operation, theirs: Operation) -> dict[str, str]:
    """Within a pair: by the last word of their keys, else the one weight and the one bias."""
    words = {key.rpartition(".")[2]: key for key in theirs.weights}
    found = {key: words[word] for key in own.weights if (word := key.rpartition(".")[2]) in words}
    for is_bias in (False, True):
        first, second = ([k for k in op.weights if k.endswith("bias") == is_bias] for op in (own, theirs))
        if len(first) == len(second) == 1:
            found[first[0]] = second[0]
    return found


def _by_values(own: Mapping[str, Fingerprint], theirs: Mapping[str, Weight]) -> dict[str, str]:
    sizes = {math.prod(held.shape) for held in own.values()}
    due = {key: extremes(weight.values) for key, weight in theirs.items() if weight.values.size in sizes}
    found = {}
    for key, held in own.items():
        alike = [other for other in due if theirs[other].values.size == math.prod(held.shape)]
        gaps = sorted(
            (_gap(held.extremes, due[other], [held.format, theirs[other].format]), other) for other in alike
        )
        if gaps and gaps[0][0] <= 1 and (len(gaps) == 1 or gaps[0][0] < CLEAR * gaps[1][0]):
            found[key] = gaps[0][1]
    claims = Counter(found.values())
    return {key: other for key, other in found.items() if claims[other] == 1}


def _gap(held: Sequence[float], due: Sequence[float], formats: Sequence[str]) -> float:
    """Between two weights' extremes, as a share of what rounding explains. A constant weight is like no other."""
    if len(held) != len(due) or not any(due[1:]):
        return math.inf
    mean, first, second = max(abs(held[0]), abs(due[0])), np.array(held[1:]), np.array(due[1:])
    size = rms(second)
    honest = max(2 * roundoff(coarsest(formats)) * (size + mean), NEAR * size)
    return rms(first - second) / honest


def _regrouped(
    own: Mapping[str, Fingerprint], theirs: Mapping[str, Weight]
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """One matrix that has the values of two or three of the other's: a fused projection, or an absorbed one."""
    first = {k: (math.prod(held.shape), held.extremes) for k, held in own.items() if len(held.shape) > 1}
    second = [key for key, weight in theirs.items() if weight.values.ndim > 1]
    if max(len(first), len(second)) > MOST_GROUPED:
        return
    for own_count, their_count in ((1, 2), (1, 3), (2, 1), (3, 1)):
        groups = itertools.combinations(first, own_count), itertools.combinations(second, their_count)
        for parts, others in itertools.product(*groups):
            if sum(first[key][0] for key in parts) == sum(theirs[key].values.size for key in others):
                held = joint_extremes([first[key] for key in parts])
                due = joint_extremes([(theirs[k].values.size, extremes(theirs[k].values)) for k in others])
                if _gap(held, due, [own[parts[0]].format, theirs[others[0]].format]) <= 1:
                    yield parts, others


def _by_size(own: Mapping[str, Fingerprint], theirs: Mapping[str, Weight]) -> dict[str, str]:
    """A matrix with wrong values still has a partner, if one of its size is left on each side."""
    first = {key: math.prod(held.shape) for key, held in own.items() if len(held.shape) > 1}
    second = {key: weight.values.size for key, weight in theirs.items() if weight.values.ndim > 1}
    counts = Counter(first.values()), Counter(second.values())
    only = {size: key for key, size in second.items() if counts[0][size] == counts[1][size] == 1}
    return {key: only[size] for key, size in first.items() if size in only}


def _by_weights(
    own: Sequence[Operation], theirs: Sequence[Operation], weights: Mapping[str, str], known: Pairs
) -> Pairs:
    """Two modules are partners if the same weights are in use within them. The innermost pair off first."""

    def within(outer: Operation, operations: Sequence[Operation]) -> list[str]:
        inner = [op for op in operations if op is outer or op.path.startswith(f"{outer.path}.")]
        return [key for op in inner for key in op.weights]

    def innermost_first(operations: Sequence[Operation], paired: Collection[Operation]) -> list[Operation]:
        return sorted((op for op in operations if op not in paired), key=lambda op: -op.path.count("."))

    free: dict[frozenset[str], list[Operation]] = {}
    for operation in innermost_first(theirs, known.values()):
        used = frozenset(within(operation, theirs)) & set(weights.values())
        free.setdefault(used, []).append(operation)
    pairs = {}
    for operation in innermost_first(own, known):
        used = frozenset(weights[key] for key in within(operation, own) if key in weights)
        if used and free.get(used):
            pairs[operation] = free[used].pop(0)
    return pairs


def _tensor_names(own: Sequence[Operation], pairs: Pairs, recorded: Collection[str]) -> dict[str, str]:
    """A name that the side gave by itself, outside its operations, is never taken from it."""
    declared = {name for operation in own for name in (operation.input, operation.output) if name}
    taken = set(recorded) - declared
    names: dict[str, str] = {}
    for operation, partner in pairs.items():
        for name, new in ((operation.output, partner.output), (operation.input, partner.input)):
            if name and new and name not in names and new not in taken:
                names[name] = new
                taken.add(new)
    # An input was recorded only for a partner to read.
    outputs = {operation.output for operation in own}
    spare = dict.fromkeys(declared - outputs, "")
    return {name: name + OWN for name in declared & taken} | spare | names
