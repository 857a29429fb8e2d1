"""Torch tensors for a tap. Needs torch alone, so it suits any `torch.nn.Module`."""

from __future__ import annotations

from typing import TypeGuard

import numpy as np
import torch

from bisect_hooks.core.formats import widen
from bisect_hooks.core.tap import Arrays

HALF_FLOATS = (torch.float16, torch.bfloat16)
PLAIN_FLOATS = (*HALF_FLOATS, torch.float32, torch.float64)  # a weight in any other format is quantised


def format_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def cast_keeping_masks(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask hides a position by its format's least value, which a score in a wider format could outweigh."""
    hidden = tensor == torch.finfo(tensor.dtype).min
    return tensor.to(dtype).masked_fill(hidden, torch.finfo(dtype).min)


def has_heads_first(value: object) -> bool:
    """Projections lay tokens out before heads, so heads come first only in a transposed view."""
    return isinstance(value, torch.Tensor) and value.ndim == 4 and value.stride(1) < value.stride(2)


def to_host(tensor: torch.Tensor) -> np.ndarray:
    """As float32, float16 or bfloat16 bits: a view, when the tensor is on the CPU in one of those."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(np.uint16)
    return (tensor if tensor.dtype is torch.float16 else tensor.float()).cpu().numpy()


def from_host(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(widen(values)).to(like.device, like.dtype)


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def writable_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Rows can be written into it, even where the tensor was an expanded view."""
    return tensor.clone(
        memory_format=torch.contiguous_format if 0 in tensor.stride() else torch.preserve_format
    )


class TorchArrays(Arrays):
    """Chooses rows and makes sketches on the tensor's own device."""

    def take(self, values: torch.Tensor, rows: np.ndarray | None) -> np.ndarray:
        if rows is None:
            return to_host(values)
        if values.is_cpu:
            return to_host(values)[rows]
        return to_host(values[torch.as_tensor(rows, device=values.device)])

    def project(self, values: torch.Tensor, matrix: np.ndarray) -> np.ndarray:
        with torch.autocast(values.device.type, enabled=False):
            return to_host(values.float() @ torch.from_numpy(matrix).to(values.device))


TORCH = TorchArrays()
