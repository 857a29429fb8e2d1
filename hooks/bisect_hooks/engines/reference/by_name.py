"""Puts a torch side's own weights into the reference by their names, since both run transformers' modules.

Unlike those that are placed by their values, these may be wrong. The weights stage judges that, and the replay
then only asks whether the kernels compute what the weights say.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from bisect_hooks.core.formats import round_input, widen
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.weights import find_weights


@contextmanager
def holding_by_name(
    model: Any,
    layout: Layout,
    stored: StoredWeights,
    layer: int | None,
    module: nn.Module,
    weights: Mapping[str, Weight],
) -> Iterator[None]:
    """Those of the layer's `weights` that are `module`'s take the place of the checkpoint's."""
    copies = {
        parameter: values.to(torch.float32, copy=True) for parameter, values in stored.of(module).items()
    }
    with ExitStack() as stack:
        stack.enter_context(stored.holding(copies))
        found = find_weights(model, layout, layer)
        for name, view, path, parameters in found:
            if name not in weights or weights[name].values.shape != view.shape or parameters[0] not in copies:
                continue
            values = torch.tensor(widen(weights[name].values))
            if len(parameters) > 1:  # experts that are modules of their own
                for parameter, part in zip(parameters, values):
                    copies[parameter].copy_(part)
                continue
            copies[parameters[0]].as_strided(view.shape, view.stride(), view.storage_offset()).copy_(values)
            if weights[name].input_range and path.endswith(".weight"):
                owner = model.get_submodule(path.removesuffix(".weight"))
                stack.enter_context(owner.register_forward_pre_hook(partial(_cut_input, weights[name])))
        yield


def _cut_input(weight: Weight, module: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    with _disable_current_modes():
        cut = round_input(args[0].float().numpy(), weight.input_format, weight.input_range)
        return (torch.from_numpy(cut).to(args[0].dtype), *args[1:])
