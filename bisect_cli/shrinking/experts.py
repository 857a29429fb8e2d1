"""Keeps the first few experts of a mixture, and fits the router to them."""

from __future__ import annotations

import re
from dataclasses import replace

from bisect_cli.shrinking.checkpoint import Checkpoint, Table, edited, numbers, tables

EXPERTS = r"^(moe_)?(n|num)_(routed_|local_)?experts$"
_CHOSEN = r"experts_per_tok|top_k_experts|moe_top_?k|^moe_k$|selected_experts"
_GROUPS, _CHOSEN_GROUPS = r"^(n_group|num_expert_groups?)$", r"^topk_groups?$"
_ONE_EXPERT = re.compile(r"experts\.(?:expert_)?([0-9]+)\.")


def count(checkpoint: Checkpoint) -> int:
    """0 if it has none. A dense model's config may still give a number."""
    stated = max(
        (n for table in tables(checkpoint.config) for n in numbers(table, EXPERTS).values()), default=0
    )
    has_router = any(
        has_expert_axis(name, tensor.shape, stated) for name, tensor in checkpoint.tensors.items()
    )
    return stated if has_router else 0


def has_expert_axis(name: str, shape: tuple[int, ...], experts: int) -> bool:
    """Whether the tensor's first axis counts the experts, as a router's does, and that of fused experts."""
    if shape[:1] != (experts,) or _ONE_EXPERT.search(name) or re.search("shared|conv", name):
        return False
    return len(shape) > 2 or bool(re.search(r"rout|expert|e_score|\.gate\.", name))


def with_experts(checkpoint: Checkpoint, kept: int) -> Checkpoint:
    experts, tensors = count(checkpoint), {}
    for name, tensor in checkpoint.tensors.items():
        if has_expert_axis(name, tensor.shape, experts):
            tensors[name] = tensor.take(0, range(kept))
        elif not (one := _ONE_EXPERT.search(name)) or int(one[1]) < kept:
            tensors[name] = tensor

    def edit(table: Table) -> Table:
        """The router takes half of the experts and groups, but still two experts: one alone has no weight."""
        if not numbers(table, EXPERTS):
            return {}
        half = max(kept // 2, 1)
        most = {EXPERTS: kept, _CHOSEN: max(half, 2), _GROUPS: half, _CHOSEN_GROUPS: max(half // 2, 1)}
        return {key: min(n, most[pattern]) for pattern in most for key, n in numbers(table, pattern).items()}

    return replace(checkpoint, config=edited(checkpoint.config, edit), tensors=tensors)
