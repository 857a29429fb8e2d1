"""A patch for the torch engine that rounds any model as a server's format would. It runs in the model's process."""

from __future__ import annotations

from typing import Any

import torch

from bisect_hooks.core.formats import round_to
from bisect_hooks.core.replies import Rounding
from bisect_hooks.core.user_code import load_function, patched

NARROWEST = 32  # narrower weights, such as a convolution's taps, are never quantised


def round_model(model: Any, rounding: Rounding, own_patch: str | None) -> Any:
    if own_patch is not None:
        model = patched(load_function(own_patch), model, torch.nn.Module, "generate")
    head = getattr(model.get_output_embeddings(), "weight", None)
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[-1] >= NARROWEST and weight.is_floating_point():
            format = rounding.head if weight is head and rounding.head else rounding.weights
            weight.copy_(_rounded(weight, format))
    for module in model.modules():
        if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
            module.register_forward_hook(lambda _, args, output: _rounded(output, rounding.activations))
            if inputs := rounding.inputs:
                module.register_forward_pre_hook(lambda _, args: tuple(_rounded(x, inputs) for x in args))
    return model


def _rounded(value: Any, format: str) -> Any:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim):
        return value
    return torch.from_numpy(round_to(value.detach().float().cpu().numpy(), format)).to(value)
