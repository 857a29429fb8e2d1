"""Keeps the tokens that a case uses, and numbers them anew. Their embeddings stay, and so does all that follows."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from bisect_cli.shrinking.checkpoint import Checkpoint, Table, edited, numbers, place_in_stack, tables

_TOKENS = re.compile(r"token_(ids?|index)$|suppress_tokens$")


def size(checkpoint: Checkpoint) -> int:
    """0 if it has none. Where the config leaves it to a default, the embedding tells."""
    stated = [n for table in tables(checkpoint.config) for n in numbers(table, "^vocab_size$").values()]
    stored = [
        each.shape[0] for name, each in checkpoint.tensors.items() if name.endswith("embed_tokens.weight")
    ]
    return max(stated or stored, default=0)


def token_axis(name: str, shape: tuple[int, ...], vocabulary: int) -> int | None:
    if vocabulary not in shape or place_in_stack(name) or re.search("norm|position|wpe", name):
        return None
    return shape.index(vocabulary)


def tokens_to_keep(checkpoint: Checkpoint, used: Collection[int], multiple: int) -> list[int]:
    """With those that the config names, and filled up to a multiple, which kernels and shards need."""
    vocabulary, needed = size(checkpoint), {*used}
    for table in (*tables(checkpoint.config), checkpoint.generation or {}):
        for key in filter(_TOKENS.search, table):
            needed |= {id for id in _as_list(table[key]) if type(id) is int and 0 <= id < vocabulary}
    others = (id for id in range(vocabulary) if id not in needed)
    return sorted([*needed, *islice(others, -len(needed) % multiple)])


def with_tokens(checkpoint: Checkpoint, kept: Sequence[int]) -> Checkpoint:
    vocabulary, new_ids = size(checkpoint), {old: new for new, old in enumerate(kept)}

    def renumbered(value: Any) -> Any:
        if isinstance(value, list):
            return [renumbered(id) for id in value]
        return new_ids.get(value, value) if type(value) is int else value

    def edit(table: Table) -> Table:
        sizes = {key: len(kept) for key, n in numbers(table, "vocab_size").items() if n == vocabulary}
        return sizes | {key: renumbered(table[key]) for key in filter(_TOKENS.search, table)}

    config = edited(checkpoint.config, edit)
    if not any("vocab_size" in table for table in tables(config)):
        (config.get("text_config") or config)["vocab_size"] = len(kept)
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        axis = token_axis(name, tensor.shape, vocabulary)
        tensors[name] = tensor if axis is None else tensor.take(axis, kept)
    generation = checkpoint.generation and edited(checkpoint.generation, edit)
    return replace(checkpoint, config=config, tensors=tensors, generation=generation)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
