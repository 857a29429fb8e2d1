"""What the watchers of single operators share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bisect_hooks.engines.torch.generation import Generation


class OperatorWatcher(TorchDispatchMode):
    """It sees every operator of the model's forward passes, and changes none."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing the compiler takes seconds

    def install(self, stack: ExitStack, generation: Generation) -> None:
        raise NotImplementedError

    def write(self, folder: Path) -> None:
        raise NotImplementedError


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def arguments_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args)) | kwargs


def is_attention(name: str) -> bool:
    return name.lstrip("_").startswith("scaled_dot_product")


def repeated_to(heads: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Keys or values [sequence, head, position, channel] in float32, with a head for each of the query's."""
    return heads.float().repeat_interleave(query.shape[-3] // heads.shape[-3], -3)
