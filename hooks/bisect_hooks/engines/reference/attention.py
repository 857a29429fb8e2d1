"""Eager attention a block of queries at a time, so that a long prompt's scores are never held whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_SCORES = 1 << 20  # at a time


def in_blocks(kernel: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """`args` are the query, keys and values, each [1, head, position, channel], and then the mask."""
    query, keys, values, *rest = args
    mask: Any = rest[0] if rest else kwargs.get("attention_mask")
    count, length = query.shape[2], keys.shape[2]
    others = [
        value for value in (*rest, *kwargs.values()) if isinstance(value, torch.Tensor) and value is not mask
    ]
    rows = max(_SCORES // (query.shape[1] * length), 16)
    is_plain = (
        isinstance(mask, torch.Tensor) and mask.is_floating_point() and mask.shape[-2:] == (count, length)
    )
    if count <= 2 * rows or not is_plain or any(other.ndim > 2 for other in others):
        return kernel(module, *args, **kwargs)

    outputs = []
    for start in range(0, count, rows):
        block = mask[..., start : start + rows, :]
        seen = (block > torch.finfo(mask.dtype).min / 2).flatten(0, -2).any(0).nonzero()
        columns = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(None)
        given = query[:, :, start : start + rows], keys[:, :, columns], values[:, :, columns]
        if rest:
            output = kernel(module, *given, block[..., columns], *rest[1:], **kwargs)
        else:
            output = kernel(module, *given, **kwargs | {"attention_mask": block[..., columns]})
        outputs.append(output[0])
    return torch.cat(outputs, dim=1), *[None] * (len(output) - 1)
