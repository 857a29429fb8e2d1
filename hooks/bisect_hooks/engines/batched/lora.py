"""The LoRA that a rank's layers hold, read from the stacks that their kernels multiply by."""

from __future__ import annotations

from typing import Any

import torch


def is_wrapper(module: Any) -> bool:
    """It is called in place of its `base_layer`, which has the weight and all that describes it."""
    return hasattr(module, "base_layer") and hasattr(module, "set_lora")


def holds_update(wrapper: Any) -> bool:
    stacks = getattr(wrapper, "lora_b_stacked", ())
    return any(bool(stack.any()) for stack in stacks)


def update_of(wrapper: Any) -> torch.Tensor | None:
    """In float32, laid out as the weight. Only one adapter is loaded, so all other slots hold zeros."""
    if not holds_update(wrapper):
        return None
    downs, ups = wrapper.lora_a_stacked, wrapper.lora_b_stacked
    if isinstance(downs, tuple):  # a linear, with a pair for each of the projections that it fuses
        return torch.cat([(up.float() @ down.float()).sum((0, 1)) for up, down in zip(ups, downs)])
    if downs.ndim == 3:  # an embedding: [slot, token, rank]
        return (downs.float() @ ups[:, 0].float().mT).sum(0)
    return (ups.float() @ downs.float()).sum((0, 1))  # the head
