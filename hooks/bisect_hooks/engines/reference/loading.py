"""Builds the model in float32 round weights that stay in the format of their files."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.loading import load_model
from bisect_hooks.engines.torch.quantized.checkpoint import quantization_config

_NARROW = {"BF16": "bfloat16", "F16": "float16"}


def load_reference(settings: Settings) -> tuple[Any, StoredWeights]:
    files = [TensorFile(path) for path in sorted(Path(settings["model"]).glob("*.safetensors"))]
    codes = {key: file.code(key) for file in files for key in file.shapes}
    narrow = {_NARROW[code] for code in codes.values() if code in _NARROW}
    dtype = narrow.pop() if len(narrow) == 1 else "float32"
    loaded = _load(settings, dtype)
    stored = {name: parameter.data for name, parameter in loaded.named_parameters(remove_duplicate=False)}
    if dtype != "float32":
        # Loading has rounded the few weights that the checkpoint keeps in float32.
        wide = {key: file for file in files for key in file.shapes if codes[key] == "F32"}
        buffers = dict(loaded.named_buffers())
        if all(key in stored or key in buffers for key in wide):
            exact = {key: torch.tensor(file[key]) for key, file in wide.items()}
            model = _skeleton(loaded, exact)
            return model, StoredWeights(model, stored | exact)
        loaded = _load(settings, "float32")
        stored = {name: parameter.data for name, parameter in loaded.named_parameters()}
    return loaded, StoredWeights(loaded, stored)


def _load(settings: Settings, dtype: str) -> Any:
    model, unloaded, _ = load_model({**settings, "dtype": dtype, "attention": "eager"})
    if unloaded:
        raise Refusal(f"{settings['model']} lacks the weight {unloaded[0]}. Use a whole checkpoint.")
    if quantization_config(Path(settings["model"])):
        raise Refusal(f"{settings['model']} is quantised. Name the original with --referee MODEL.")
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    return model.requires_grad_(False)


def _skeleton(loaded: Any, exact: dict[str, torch.Tensor]) -> Any:
    """The model made anew in float32, since the tables that it derives take the format that it was made in."""
    config = copy.deepcopy(loaded.config)
    for part in (config, *(value for value in vars(config).values() if hasattr(value, "to_dict"))):
        for key in {"dtype", "torch_dtype"} & vars(part).keys():
            setattr(part, key, torch.float32)
    with _parameters_without_values():
        model = type(loaded)(config)
    # Parameters that are tied in the loaded model are tied here, and no others.
    made: dict[int, nn.Parameter] = {}
    for name, parameter in loaded.named_parameters(remove_duplicate=False):
        path, _, own = name.rpartition(".")
        new = made.setdefault(id(parameter), nn.Parameter(torch.empty(0), requires_grad=False))
        setattr(model.get_submodule(path), own, new)
    saved = loaded.state_dict(keep_vars=True)
    for name, buffer in model.named_buffers():
        if name in saved:
            buffer.data = exact.get(name, saved[name]).to(buffer.dtype)
    model.generation_config = getattr(loaded, "generation_config", None)
    return model.eval()


@contextmanager
def _parameters_without_values() -> Iterator[None]:
    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        yield
