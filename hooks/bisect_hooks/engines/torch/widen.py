"""`keep_float32`: some modules of a half-precision model compute in float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from transformers.utils import ModelOutput

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import matches
from bisect_hooks.engines.torch.arrays import HALF_FLOATS, cast_keeping_masks, is_float
from bisect_hooks.engines.torch.layout import Layout, text_modules
from bisect_hooks.engines.torch.state import substituted


def keep_in_float32(stack: ExitStack, model: Any, layout: Layout, patterns: Sequence[str]) -> None:
    """Until `stack` closes. A pattern fits a module's path, or our name for its output."""
    modules, paths = text_modules(model), set()
    head = model.get_output_embeddings()
    for pattern in patterns:
        found = {path for path in modules if path and fnmatchcase(path, pattern)}
        found |= {path for path, module in modules.items() if module is head and pattern == "logits"}
        found = found or {
            point.path
            for point in layout.points
            if point.at != "input" and any(matches([pattern], point.layer, name) for name in point.tensors)
        }
        if not found:
            raise Refusal(
                f"keep_float32: no module is named {pattern}. Write it as {layout.layers[0].path}, *.mlp or logits."
            )
        paths |= found
    for module in {modules[path] for path in paths}:
        # The logits go to no other module, and rounding them is most of what a head loses.
        call = partial(_call_in_float32, module, module._call_impl, module is not head, model.dtype)
        stack.enter_context(substituted(vars(module), "_call_impl", call))


def _call_in_float32(
    module: torch.nn.Module,
    call: Callable[..., Any],
    narrows: bool,
    dtype: torch.dtype,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The weights are widened only while it runs, since another module may share them."""
    narrow = {
        tensor: tensor.data
        for tensor in (*module.parameters(), *module.buffers())
        if tensor.dtype in HALF_FLOATS
    }
    given = (*args, *kwargs.values())
    floats = [value for value in given if is_float(value)]
    device = next((tensor.device.type for tensor in (*floats, *narrow)), "cpu")
    try:
        for tensor, data in narrow.items():
            tensor.data = data.float()
        with torch.autocast(device, enabled=False):
            wide = {key: _cast(value, HALF_FLOATS, torch.float32) for key, value in kwargs.items()}
            output = call(*_cast(args, HALF_FLOATS, torch.float32), **wide)
    finally:
        for tensor, data in narrow.items():
            tensor.data = data
    was_wide = not narrow and bool(floats) and all(tensor.dtype not in HALF_FLOATS for tensor in floats)
    return _cast(output, (torch.float32,), dtype) if narrows and not was_wide else output


def _cast(value: Any, formats: Sequence[torch.dtype], dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return cast_keeping_masks(value, dtype) if value.dtype in formats else value
    if type(value) in (tuple, list):
        return type(value)(_cast(item, formats, dtype) for item in value)
    if isinstance(value, ModelOutput):
        return type(value)(**{key: _cast(item, formats, dtype) for key, item in value.items()})
    return value
