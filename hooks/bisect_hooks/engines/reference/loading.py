"""Builds the model in float32 round weights that stay in their files."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers.modeling_utils
from torch import nn

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.engines.reference.deferred import Deferred, from_file
from bisect_hooks.engines.reference.weights import SMALL, StoredWeights
from bisect_hooks.engines.torch.config import RELEASE
from bisect_hooks.engines.torch.loading import load_model
from bisect_hooks.engines.torch.quantized.checkpoint import quantization_config
from bisect_hooks.engines.torch.state import substituted

_NARROW = {"BF16": "bfloat16", "F16": "float16"}
_LOADED = "_is_hf_initialized"  # transformers fills a tensor without this mark anew
_FORMAT = "format_in_file"


def load_reference(settings: Settings) -> tuple[Any, StoredWeights]:
    if quantization_config(Path(settings["model"])):
        raise Refusal(f"{settings['model']} is quantised. Name the original with --referee MODEL.")
    if RELEASE < (5,):
        return _load_mapped(settings)
    with (
        substituted(vars(transformers.modeling_utils), "safe_open", _DeferredFile),
        nn.modules.module.register_module_parameter_registration_hook(_read_small_parameter),
        nn.modules.module.register_module_buffer_registration_hook(_read_buffer),
    ):
        model = _load(settings, "float32")
    stored = {name: _as_stored(parameter) for name, parameter in model.named_parameters()}
    _give_empty_parameters(model, like=model)
    return model, StoredWeights(model, stored)


class _DeferredFile(AbstractContextManager["_DeferredFile"]):
    """In the place of safetensors' reader. transformers then renames and converts weights without reading any."""

    def __init__(self, path: str, *args: Any, **kwargs: Any) -> None:
        self._file = TensorFile(Path(path))

    def __exit__(self, *exception: object) -> None:
        """The file stays mapped for as long as a weight needs it."""

    def keys(self) -> list[str]:
        return list(self._file.shapes)

    def get_slice(self, key: str) -> torch.Tensor:
        values, code = self._file[key], self._file.code(key)
        if code == "F32" or code in _NARROW:
            return from_file(values, getattr(torch, _NARROW.get(code, "float32")))
        return torch.tensor(values)


def _read_small_parameter(module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
    """Some models write to their small tensors as they load."""
    if not isinstance(parameter, Deferred) or parameter.numel() > SMALL:
        return None
    read = nn.Parameter(parameter.read(), requires_grad=False)
    vars(read).update({_LOADED: getattr(parameter, _LOADED, False), _FORMAT: parameter.as_stored().dtype})
    return read


def _read_buffer(module: nn.Module, name: str, buffer: Any) -> torch.Tensor | None:
    if not isinstance(buffer, Deferred):
        return None
    read = buffer.read()
    setattr(read, _LOADED, getattr(buffer, _LOADED, False))
    return read


def _as_stored(parameter: nn.Parameter) -> torch.Tensor:
    if isinstance(parameter, Deferred):
        return parameter.as_stored()
    return parameter.data.to(getattr(parameter, _FORMAT, parameter.dtype))


def _load_mapped(settings: Settings) -> tuple[Any, StoredWeights]:
    """Before release 5, transformers converts no weights, and leaves those that it need not cast mapped."""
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
    _give_empty_parameters(model, like=loaded)
    saved = loaded.state_dict(keep_vars=True)
    for name, buffer in model.named_buffers():
        if name in saved:
            buffer.data = exact.get(name, saved[name]).to(buffer.dtype)
    model.generation_config = getattr(loaded, "generation_config", None)
    return model.eval()


def _give_empty_parameters(model: Any, like: Any) -> None:
    """Those that are tied in `like` are tied here, and no others."""
    made: dict[int, nn.Parameter] = {}
    for name, parameter in list(like.named_parameters(remove_duplicate=False)):
        path, _, own = name.rpartition(".")
        new = made.setdefault(id(parameter), nn.Parameter(torch.empty(0), requires_grad=False))
        setattr(model.get_submodule(path), own, new)


@contextmanager
def _parameters_without_values() -> Iterator[None]:
    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        yield
