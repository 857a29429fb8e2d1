"""A model that accelerate has spread by a `device_map`. A module on disk has its weights only while it runs."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from bisect_hooks.core.settings import SCRATCH


def own_offload_folder() -> str:
    """For weights that transformers converts as it loads. Two sides in one folder would overwrite each other's."""
    return tempfile.mkdtemp(prefix="offload-", dir=os.environ.get(SCRATCH))


def input_device(model: Any) -> torch.device:
    """`model.device` is that of its first weight, which is no real one while the weight is on disk."""
    if model.device.type != "meta":
        return model.device
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((device for device in devices if device is not None), "cpu"))  # 0 is a GPU


def computing_device(model: Any) -> torch.device:
    """An accelerator, if any part of the model runs on one."""
    places = {*getattr(model, "hf_device_map", {}).values()} - {"cpu", "disk"}
    return torch.device(min(places, key=str)) if places else input_device(model)


def autocasting(model: Any, format: str | None) -> AbstractContextManager[Any]:
    """`format` is the `autocast` setting."""
    return torch.autocast(computing_device(model).type, getattr(torch, format)) if format else nullcontext()


@contextmanager
def in_memory(model: Any, layers: Sequence[Any] = (), layer: int | None = None) -> Iterator[None]:
    """Within the block, one layer's weights are loaded, or those outside the layers."""
    if layer is None:
        inside = {module for each in layers for module in each.modules()}
        modules = [module for module in model.modules() if module not in inside]
    else:
        modules = list(layers[layer].modules())
    with ExitStack() as stack:
        for module in filter(_is_offloaded, modules):
            from accelerate.utils import align_module_device

            stack.enter_context(align_module_device(module, "cpu"))
        yield


def _is_offloaded(module: Any) -> bool:
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))
