"""Puts a model back as it was loaded, without copying its weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Buffers that a run rewrites in place (RoPE's frequencies) are tiny. Larger ones are tables and masks, which
# a run replaces whole, so keeping the old object is enough.
_LARGEST_COPIED = 1 << 16
# With this, transformers notes that it has hooked a model's layers.
# The hooks stay, and without the note would be doubled.
_HAS_COLLECTORS = "_output_capturing_hooks_installed"


class Snapshot:
    """Every module's attributes and buffers: dynamic RoPE and static caches keep state in both."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        for module in model.modules():
            attributes = vars(module)
            for value in (attributes, *attributes.values()):
                if type(value) in (dict, list) or value is module._buffers:
                    self._containers.append((value, value.copy()))
            for value in (*attributes.values(), *module._buffers.values()):
                if type(value) is torch.Tensor and value.numel() <= _LARGEST_COPIED:
                    self._tensors.append((value, value.detach().clone()))

    def restore(self) -> None:
        for container, content in self._containers:
            if isinstance(container, dict) and _HAS_COLLECTORS in container:
                content[_HAS_COLLECTORS] = container[_HAS_COLLECTORS]
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                container.update(content)
        for tensor, values in self._tensors:
            if not tensor.is_meta and not torch.equal(tensor, values):
                tensor.detach().copy_(values)


@contextmanager
def substituted(namespace: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        namespace.pop(name, None)
        namespace.update(before)
