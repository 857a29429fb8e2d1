"""A server's quantised linear layers. Each kernel packs its weight in its own way, so the kernel is asked for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from bisect_hooks.core.types import NEAREST
from bisect_hooks.engines.torch.quantized.modules import identity_in_blocks
from bisect_hooks.engines.torch.quantized.storage import Storage, declared, declared_inputs

_FIXED_RANGES = {"int8": (-128, 127), "fp8": (-448, 448)}  # in units of the input's scale
_EXACT_IN_BOTH = 64  # of those units


def is_quantized(module: Any) -> bool:
    method = getattr(module, "quant_method", None)
    return method is not None and not type(method).__name__.startswith("Unquantized")


def storage_of(module: Any, config: Mapping[str, Any]) -> Storage | None:
    """None if the weight cannot be read. `config` is the checkpoint's `quantization_config`."""
    storage, inputs = declared(config), declared_inputs(config)
    if storage is None and "fp8" in type(module.quant_method).__name__.lower():  # made as the server loads
        storage, inputs = Storage("fp8/tensor", NEAREST), "fp8/row"
    kind = inputs and inputs.partition("/")[0]
    if storage is None or not hasattr(module, "input_size") or (kind and kind not in _FIXED_RANGES):
        return None  # 4 bits cannot hold the identity
    if kind and (scale := _input_scale(module)):
        zero = getattr(module, "input_zero_point", None)
        low, high = ((end - (0 if zero is None else int(zero.max()))) * scale for end in _FIXED_RANGES[kind])
        storage = replace(storage, input_range=(low, high))
    return replace(storage, input_format=inputs)


def times_identity(module: Any) -> torch.Tensor:
    width = getattr(module, "input_size_per_partition", module.input_size)  # a router is not split
    device = next(module.parameters()).device
    # Negative, since int8 kernels for a CPU without VNNI add 128 to their input, and saturate on large products.
    height = -(_EXACT_IN_BOTH * _input_scale(module) or 1.0)
    columns = [
        module.quant_method.apply(module, (height * rows).to(module.params_dtype))
        for rows in identity_in_blocks(width, device)
    ]
    return (torch.cat(columns).T.float() / height).to(module.params_dtype).contiguous()


def _input_scale(module: Any) -> float:
    """Zero unless it is fixed."""
    scale = getattr(module, "input_scale", None)
    return 0.0 if scale is None else float(scale.max())
