"""Keeps some of a stack's layers, with the config's lists and counts made to fit.

Stacks of equal depth, as an encoder's and a decoder's often are, are cut alike.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from bisect_cli.shrinking.checkpoint import Checkpoint, Table, Tensor, edited, numbers, place_in_stack, tables

DEPTH = r"^((num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(decoder|encoder)_layers|depth)$"
_FIRST_LAYERS = r"first_k|dense_layers|window_layers|layer_start"  # how many at the start are of another kind
_LAST_LAYERS = r"shared_layers"
_PERIOD = r"(window|layer|attn|attention|sparse).*_(pattern|period|interval|step|freq)$|every_n_layers"
_OFFSET = r"layer_offset$"
_MOST_UNRUN = 3  # layers that a checkpoint may hold past its depth, to predict further tokens


def stacks(checkpoint: Checkpoint) -> dict[str, int]:
    """The depth of each stack that the config gives one for, by the start of its tensors' names."""
    stored: dict[str, int] = {}
    for stack, layer, _ in filter(None, map(place_in_stack, checkpoint.tensors)):
        stored[stack] = max(stored.get(stack, 0), layer + 1)
    stated = {depth for table in tables(checkpoint.config) for depth in _depths(table)}
    found = {stack: count for stack, count in stored.items() if count in stated}
    for stack, count in stored.items():
        unclaimed = [depth for depth in stated - {*found.values()} if 0 < count - depth <= _MOST_UNRUN]
        if unclaimed and stack not in found:
            found[stack] = max(unclaimed)
    return found


def kinds(checkpoint: Checkpoint, depth: int) -> list[str]:
    """For each layer, a text that is equal for layers that the checkpoint does not tell apart."""
    own = {stack for stack, its_depth in stacks(checkpoint).items() if its_depth == depth}
    shapes: list[list[object]] = [[] for _ in range(depth)]
    for name, tensor in sorted(checkpoint.tensors.items()):
        if (place := place_in_stack(name)) and place[0] in own and place[1] < depth:
            shapes[place[1]].append((place[2], tensor.shape))
    return [
        repr((shapes[layer], _config(checkpoint.config, depth, [layer], False))) for layer in range(depth)
    ]


def counts_from_an_end(key: str) -> bool:
    return bool(re.search(f"{_FIRST_LAYERS}|{_LAST_LAYERS}", key))


def has_period(checkpoint: Checkpoint) -> bool:
    """Whether the config says that every so many layers, one is of another kind."""
    return any(
        period > 1 for table in tables(checkpoint.config) for period in numbers(table, _PERIOD).values()
    )


def with_layers(
    checkpoint: Checkpoint, depth: int, kept: Sequence[int], one_period: bool = False
) -> Checkpoint:
    """`kept` may repeat a layer. With `one_period`, they make up one period of the config's pattern."""
    own = {stack for stack, its_depth in stacks(checkpoint).items() if its_depth == depth}
    widths = [width for table in tables(checkpoint.config) for width in numbers(table, "per_layer").values()]
    tensors: dict[str, Tensor] = {}
    for name, tensor in checkpoint.tensors.items():
        if place_in_stack(name):
            tensors |= dict.fromkeys(_renamed(name, own, kept), tensor)
        else:
            tensors[name] = _by_layer(name, tensor, widths, depth, kept)
    config = _config(checkpoint.config, depth, kept, one_period)
    return replace(checkpoint, config=edited(config, lambda table: _paths(table, own, kept)), tensors=tensors)


def _depths(table: Table) -> set[int]:
    """Some configs give only a list of their layers' kinds."""
    lists = (value for key, value in table.items() if re.match(r"layers?_.*types?$", key))
    return {*numbers(table, DEPTH).values()} or {len(value) for value in lists if isinstance(value, list)}


def _config(config: Table, depth: int, kept: Sequence[int], one_period: bool) -> Table:
    def edit(table: Table) -> Table:
        if depth not in _depths(table):
            return {}
        changes = {key: _value(key, value, depth, kept) for key, value in table.items()}
        if one_period:
            changes |= {key: len(kept) for key, period in numbers(table, _PERIOD).items() if period > 1}
            changes |= dict.fromkeys(numbers(table, _OFFSET), len(kept) - 1)
        return changes

    return edited(config, edit)


def _value(key: str, value: Any, depth: int, kept: Sequence[int]) -> Any:
    if type(value) is int:
        if re.search(DEPTH, key) and value == depth:
            return len(kept)
        if re.search(_FIRST_LAYERS, key):
            return sum(layer < value for layer in kept)
        if re.search(_LAST_LAYERS, key):
            return sum(layer >= depth - value for layer in kept)
    elif isinstance(value, list):
        if re.search("layer|idx|indices", key) and _are_indices(value, depth):
            return [new for new, old in enumerate(kept) if old in value]
        if len(value) == depth and not re.search("token|architectures|limit|^mtp", key):
            return [value[layer] for layer in kept]
    elif isinstance(value, str) and key.endswith("pattern") and len(value) == depth:
        return "".join(value[layer] for layer in kept)
    elif isinstance(value, dict) and "layer" in key and all(name.isdecimal() for name in value):
        by_layer = {int(name): own for name, own in value.items()}
        return {str(new): by_layer[old] for new, old in enumerate(kept) if old in by_layer}
    return value


def _are_indices(values: list[Any], depth: int) -> bool:
    return all(type(value) is int and 0 <= value < depth for value in values) and values == sorted({*values})


def _renamed(name: str, own: Collection[str], kept: Sequence[int]) -> list[str]:
    """No name if its layer goes, and several if it is repeated."""
    place = place_in_stack(name)
    if place is None or place[0] not in own:
        return [name]
    stack, layer, rest = place
    return [f"{stack}.{new}.{rest}" for new, old in enumerate(kept) if old == layer]


def _paths(table: Table, own: Collection[str], kept: Sequence[int]) -> Table:
    """Lists of modules, such as those that a quantisation leaves alone."""
    return {
        key: [new for name in value for new in _renamed(name, own, kept)]
        for key, value in table.items()
        if isinstance(value, list) and all(isinstance(name, str) for name in value)
    }


def _by_layer(name: str, tensor: Tensor, widths: Sequence[int], depth: int, kept: Sequence[int]) -> Tensor:
    """A tensor outside the stack may hold a run of channels for each layer."""
    for width in widths if "per_layer" in name and len(tensor.shape) > 1 else ():
        if depth * width in tensor.shape:
            channels = [layer * width + channel for layer in kept for channel in range(width)]
            return tensor.take(tensor.shape.index(depth * width), channels)
    return tensor
