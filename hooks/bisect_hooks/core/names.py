"""Our names for tensors, their order of execution, and the patterns that select them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

ATTENTION_BLOCK = (
    "attn_norm",
    "q",
    "k",
    "v",
    "q_norm",
    "k_norm",
    "q_rope",
    "k_rope",
    "k_cache",
    "v_cache",
    "attn",
    "attn_out",
    "post_attn_norm",
)
MLP_BLOCK = ("mlp_norm", "router", "gate", "up", "act", "mlp_out", "post_mlp_norm")
IN_LAYER = (*ATTENTION_BLOCK, *MLP_BLOCK, "out")
OUTSIDE = ("embed", "final_norm", "logits")
CACHES = ("k_cache", "v_cache")
INDEXER_CACHE = "indexer_cache"  # the keys by which sparse attention chooses its positions
BY_POSITION = (*CACHES, INDEXER_CACHE)
STATES = ("conv_state", "recurrent_state")  # carried from pass to pass; one row, at the pass's last position
PADDING = "padding"  # `MODULE:padding` is the rows before a sequence in its batch, as one row: evidence, never judged
TOWER = "tower:"  # begins the name of a tower's point or weight: see `core.towers`
NORMS = ("attn_norm", "q_norm", "k_norm", "post_attn_norm", "mlp_norm", "post_mlp_norm", "final_norm")
LINEARS = ("q", "k", "v", "attn_out", "router", "gate", "up", "mlp_out", "logits")
BY_HEAD = ("q", "k", "v", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache", "v_cache", "attn")

# The cache that a tensor is written to, if it is the last of these that its layer makes.
CACHE_OF = {
    "k": "k_cache",
    "k_norm": "k_cache",
    "k_rope": "k_cache",
    "v": "v_cache",
    **{f"{cache}:input": cache for cache in BY_POSITION},
}

_RANK = {name: rank for rank, name in enumerate(("embed", *IN_LAYER, "final_norm", "logits"))}


def label(layer: int | None, tensor: str) -> str:
    """`layers.3.attn_norm`, or `logits` outside the layers: the key of every table of tensors."""
    return tensor if layer is None else f"layers.{layer}.{tensor}"


def shown(tensor: str) -> str:
    """The name in a report. `attn_out:projection` is a part of our `attn_out`; `mixer.norm:input` is no one's."""
    ours = tensor.partition(":")[0]
    return ours if ours in _RANK or ours == INDEXER_CACHE else tensor


def unlabel(text: str) -> tuple[int | None, str]:
    parts = text.split(".", 2)
    if len(parts) == 3 and parts[0] == "layers" and _is_number(parts[1]):
        return int(parts[1]), parts[2]
    return None, text


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def is_within(path: str, module: str) -> bool:
    """Whether a dotted path is that module's, or lies inside it. The whole model's path is empty."""
    return not module or f"{path}.".startswith(f"{module}.")


def in_order(tensors: Iterable[str]) -> list[str]:
    """Execution order. An engine's own name stays after the last of our names that came before it."""
    ranks: dict[str, tuple[int, int]] = {}
    last = -1
    for index, name in enumerate(tensors, 1):
        last = _RANK.get(name, last)
        ranks.setdefault(name, (last, 0 if name in _RANK else index))
    return sorted(ranks, key=ranks.__getitem__)


def matches(patterns: Iterable[str], layer: int | None, tensor: str) -> bool:
    """Whether a shell pattern fits `attn`, `3.attn` or `layers.3.attn`, whichever way it is spelt."""
    spellings = [tensor, shown(tensor)]
    if layer is not None:
        spellings += [prefix + name for name in spellings for prefix in (f"{layer}.", f"layers.{layer}.")]
    return any(fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)


def rename(table: Mapping[str, str], own: str) -> tuple[int | None, str] | None:
    """Look an engine's name up in a `names` table. `{layer}` in a key stands for the layer's number."""
    if own in table:
        return unlabel(table[own])
    for key, ours in table.items():
        before, found, after = key.partition("{layer}")
        number = own[len(before) : len(own) - len(after)]
        if found and own.startswith(before) and own.endswith(after) and _is_number(number):
            return int(number), ours
    return None
