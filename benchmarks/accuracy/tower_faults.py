"""Patches that plant a fault in one module of any torch model."""

from __future__ import annotations

from typing import Any


def spoil(model: Any, path: str, how: str, size: float) -> None:
    import torch

    module = model.get_submodule(path)

    def noise(like: Any) -> Any:
        drawn = torch.randn(like.shape, generator=torch.Generator().manual_seed(0))
        return (size * like.float().square().mean().sqrt() * drawn).to(like.dtype)

    if how == "weight":
        module.weight += noise(module.weight)
    elif how == "scale":
        module.register_forward_hook(lambda _, args, output: output * (1 + size))
    else:
        module.register_forward_hook(lambda _, args, output: output + noise(output))
