"""All that one call of a module may change, so that the same call can be made again."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterable
from typing import Any

import torch

from bisect_hooks.engines.torch.state import Snapshot
from bisect_hooks.modules.state import is_cache, layer_slots


class CallSnapshot:
    def __init__(self, module: torch.nn.Module, arguments: Iterable[Any], layer: int | None) -> None:
        self._module = Snapshot(module)
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        for argument in arguments:
            self._keep_containers(argument, depth=5)
            if is_cache(argument):
                written = (
                    [slot.array for _, slot in layer_slots(argument, layer)] if layer is not None else []
                )
            else:
                written = argument if isinstance(argument, list) else [argument]
            self._tensors += [
                (t, t.clone()) for t in written if isinstance(t, torch.Tensor) and not _is_mask(t)
            ]

    def restore(self) -> None:
        self._module.restore()
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, values in self._tensors:
            if 0 not in tensor.stride():
                tensor.copy_(values)

    def _keep_containers(self, value: Any, depth: int) -> None:
        if isinstance(value, UserDict) or "Cache" in "".join(kind.__name__ for kind in type(value).__mro__):
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict | list | set) and depth:
            self._containers.append((value, value.copy()))
            for item in value.values() if isinstance(value, dict) else value:
                if isinstance(item, torch.Tensor):
                    if not item.ndim:  # a count of tokens, which grows in place
                        self._tensors.append((item, item.clone()))
                elif not isinstance(item, int | float | str | None):
                    self._keep_containers(item, depth - 1)


def _is_mask(tensor: torch.Tensor) -> bool:
    """It is large, and nothing writes to it."""
    return tensor.ndim == 4 and tensor.shape[1] == 1 and tensor.shape[2] == tensor.shape[3] > 256
