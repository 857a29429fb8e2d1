"""Divides a config's widths, and works out the shapes that its tensors then have.

A checkpoint does not say what an axis counts. So each axis is read as the simplest formula of the config's sizes
that gives its length, and the same formula of the new sizes is its new length.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from bisect_cli.shrinking import experts, layers, vocabulary
from bisect_cli.shrinking.checkpoint import Checkpoint, Table, edited, numbers, tables
from bisect_cli.shrinking.random_weights import randomised

Part = Literal["heads", "channels", "hidden", "inner"]
PARTS: tuple[Part, ...] = ("heads", "channels", "hidden", "inner")

_KEY_HEADS = r"(key_value|kv)_heads$"
# The first pattern that fits a key says what it is.
_KEYS = {
    "heads": r"(^|_)(n|num)_(.*_)?heads?$|attention_heads$",
    "channels": r"head_?(dim|size)|d_head|d_kv|kv_channels|rotary_dim|_rank$|state_(size|dim)|d_state"
    r"|hidden_size_per_layer",
    "inner": r"intermediate_size|ffn_(hidden_size|dim)|^(d_ff|dff|n_inner|ff_dim|block_ff_dim)$",
    "hidden": r"hidden_size$|^(n_embd|d_model|block_dim|conv_dim|lru_width|mamba_d_ssm)$"
    r"|emb(ed|edding)?_(proj_)?(dim|size)$",
    "fixed": rf"groups$|conv|kernel|shared_experts|patch_size|num_channels|{layers.DEPTH}",
}
_LEAST = {"heads": 2, "channels": 4, "hidden": 16, "inner": 16}
_LARGEST_CONSTANT = 8  # an axis no longer than this may be a constant of the model's code


@dataclass(frozen=True)
class Divisors:
    """Fewer heads, and fewer channels in each, make the hidden size smaller too, and that the MLP's inner size."""

    heads: int = 1
    channels: int = 1
    hidden: int = 1
    inner: int = 1

    def of(self, part: str) -> int:
        hidden = self.heads * self.channels * self.hidden
        return {**vars(self), "hidden": hidden, "inner": hidden * self.inner, "fixed": 1}[part]


class Size(NamedTuple):
    old: int
    new: int


def hidden_size(checkpoint: Checkpoint) -> int:
    return max((n for table in tables(checkpoint.config) for n in _keys(table, "hidden").values()), default=0)


def options(checkpoint: Checkpoint, so_far: Divisors, part: Part) -> list[Divisors]:
    """Those that leave whole numbers, narrowest first."""
    every = list(tables(checkpoint.config))
    sizes = [n for table in every for key, n in _keys(table, part).items() if not re.search(_KEY_HEADS, key)]
    if part == "channels":  # a head's size may be left to follow from the hidden size
        sizes += [size.old for table in every for size in _head_sizes(table, Divisors())]
    hidden = [n for table in every for n in _keys(table, "hidden").values()]
    found: list[Divisors] = []
    common = math.gcd(*sizes)
    for divisor in (n for n in range(min(common, 4096), 1, -1) if common % n == 0):
        option = replace(so_far, **{part: divisor})
        leaves_enough = min(sizes) // option.of(part) >= _LEAST[part]
        fits = all(
            n % option.of("hidden") == 0 and n // option.of("hidden") >= _LEAST["hidden"] for n in hidden
        )
        if leaves_enough and fits:
            found.append(option)
    return found


def narrowed(checkpoint: Checkpoint, divisors: Divisors, seed: int) -> Checkpoint:
    """With random weights, since no part of a trained matrix stands for the whole."""
    config = edited(checkpoint.config, lambda table: _new_values(table, divisors))
    return replace(randomised(checkpoint, seed, new_shapes(checkpoint, divisors)), config=config)


def new_shapes(checkpoint: Checkpoint, divisors: Divisors) -> dict[str, tuple[int, ...]]:
    of_experts, of_tokens = experts.count(checkpoint), vocabulary.size(checkpoint)
    lengths = {
        (by_head, in_mlp): _new_lengths(checkpoint.config, divisors, by_head, in_mlp)
        for by_head, in_mlp in itertools.product((False, True), repeat=2)
    }
    shapes = {}
    for name, tensor in checkpoint.tensors.items():
        shape = tensor.shape
        stays = {vocabulary.token_axis(name, shape, of_tokens)}
        if experts.has_expert_axis(name, shape, of_experts) or (
            shape[1:] and re.search("position|wpe", name)
        ):
            stays.add(0)
        if "conv" in name or "patch" in name:  # a kernel
            stays |= {*range(2, len(shape))}
        by_head = len(shape) == 1 and not re.search(r"norm|weight$|\.bias$", name)
        new = lengths[by_head, not re.search(r"attn\.|attention\.", name)]
        shapes[name] = tuple(n if axis in stays else new.get(n, n) for axis, n in enumerate(shape))
    return shapes


def _part_of(key: str) -> str | None:
    return next((part for part, pattern in _KEYS.items() if re.search(pattern, key)), None)


def _keys(table: Table, part: str) -> dict[str, int]:
    return {key: value for key, value in numbers(table, _KEYS[part]).items() if _part_of(key) == part}


def _divided(size: int, part: str, divisors: Divisors) -> int:
    new = max(size // divisors.of(part), 1)
    return min(size, max(new, 4)) if part == "inner" else new


def _new_values(table: Table, divisors: Divisors) -> Table:
    changes: dict[str, object] = {
        key: _divided(size, part, divisors) for part in PARTS for key, size in _keys(table, part).items()
    }
    for key, value in table.items():
        if not isinstance(value, list):
            continue
        if key.endswith("_factor"):  # one for each of RoPE's frequencies
            changes[key] = value[:: divisors.channels]
        elif (part := "channels" if key.endswith("rope_section") else _part_of(key)) in PARTS:
            changes[key] = [_divided(n, part, divisors) if type(n) is int and n > 0 else n for n in value]
    return changes


def _sizes(table: Table, part: str, divisors: Divisors) -> list[Size]:
    by_layer = [value for key, value in table.items() if isinstance(value, list) and _part_of(key) == part]
    found = [
        *_keys(table, part).values(),
        *(n for each in by_layer for n in each if type(n) is int and n > 0),
    ]
    return [Size(n, _divided(n, part, divisors)) for n in dict.fromkeys(found)]


def _head_sizes(table: Table, divisors: Divisors) -> list[Size]:
    if any(re.search("head", key) for key in _keys(table, "channels")):
        return []
    heads = max(_sizes(table, "heads", divisors), default=None)
    hidden = _sizes(table, "hidden", divisors)
    return [Size(each.old // heads.old, each.new // heads.new) for each in hidden if heads]


def _new_lengths(config: Table, divisors: Divisors, by_head: bool, in_mlp: bool) -> dict[int, int]:
    """From old lengths to new ones. Where two formulas give one length, the simpler wins."""
    lengths = {1: 1}
    for rank, formulas in enumerate(zip(*(_formulas(t, divisors, by_head, in_mlp) for t in tables(config)))):
        for old, new in itertools.chain(*formulas):
            if rank == 0 or old > _LARGEST_CONSTANT:
                lengths.setdefault(old, new)
    return lengths


def _formulas(table: Table, divisors: Divisors, by_head: bool, in_mlp: bool) -> Iterator[list[Size]]:
    """In ranks, simplest first. `by_head` is for a tensor that likely has one value for each head."""
    heads, channels, hidden, inner, fixed = (_sizes(table, part, divisors) for part in (*PARTS, "fixed"))
    channels += _head_sizes(table, divisors)
    wide = hidden + (inner if in_mlp else [])
    counts, few = heads + fixed, [Size(n, n) for n in (2, 3, 4)]
    yield counts + wide + channels if by_head else wide + channels + counts
    of_heads = _products(counts, channels)
    yield of_heads + _products(few + fixed, wide)
    pairs = _sums(channels, channels)
    yield pairs + _products(heads, pairs) + _products(few, of_heads + heads)
    fused = _sums(of_heads + _products(few[:1], hidden), _products(few[:1], of_heads))  # as q with k and v
    yield fused
    doubled = _products(few[:1], of_heads + _products(few[:1], hidden))
    yield _sums(_sums(doubled, _products(few[:1], of_heads)), heads)  # with a gate, and a step for each head


def _products(left: list[Size], right: list[Size]) -> list[Size]:
    return list(dict.fromkeys(Size(a.old * b.old, a.new * b.new) for a in left for b in right))


def _sums(left: list[Size], right: list[Size]) -> list[Size]:
    return list(dict.fromkeys(Size(a.old + b.old, a.new + b.new) for a in left for b in right))
