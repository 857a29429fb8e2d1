"""A loaded model's quantised modules. Their weights are dequantised only while one layer is being read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bisect_hooks.core.errors import first_line
from bisect_hooks.core.types import Note, Weight
from bisect_hooks.engines.torch.arrays import PLAIN_FLOATS
from bisect_hooks.engines.torch.layout import layer_of
from bisect_hooks.engines.torch.quantized.checkpoint import Scaled, damaged, quantization_config
from bisect_hooks.engines.torch.quantized.modules import Quantized, recognise
from bisect_hooks.engines.torch.quantized.storage import PROBED, Storage, declared
from bisect_hooks.engines.torch.state import substituted

_MISFIT = (RuntimeError, ValueError, KeyError, TypeError, AttributeError, AssertionError, IndexError)


def decompress(model: Any, folder: Path) -> None:
    """compressed-tensors would do this in the first pass, after which a Snapshot would undo half of it."""
    if not hasattr(model, "ct_decompress_hook"):
        return
    from compressed_tensors.compressors import decompress_module

    compressor = model.hf_quantizer.compressor
    compressor.remove_decompression_hook(model)
    for path, module in model.named_modules():
        if getattr(module, "quantization_status", None) == "compressed":
            with _fitting(folder, path):
                decompress_module(module, compressor.force_compression_format)


@contextmanager
def _fitting(folder: Path, path: str) -> Iterator[None]:
    """Each library has its own errors for the parts of a weight that do not fit together."""
    try:
        yield
    except _MISFIT as error:
        raise damaged(folder, f"{path}: {first_line(error)}") from error


class QuantizedModules:
    def __init__(self, model: Any, layers: Sequence[str], folder: Path, dtype: torch.dtype) -> None:
        """`layers` are the paths of the decoder's layers."""
        config = quantization_config(folder)
        self._model, self._layers, self._dtype, self._declared = model, layers, dtype, declared(config)
        self._scaled = Scaled.read(folder) if self._declared else Scaled(frozenset())
        self._folder = folder
        self.by_path: dict[str, Quantized] = {}
        for path, module in model.named_modules():
            with _fitting(folder, path):
                if found := recognise(module, dtype, self._declared):
                    self.by_path[path] = found

    @contextmanager
    def as_plain(self, layer: int | None) -> Iterator[None]:
        """Meanwhile each of the layer's quantised modules has a plain weight, its bias, and nothing else."""
        with ExitStack() as stack:
            for path, found in self.by_path.items():
                if layer_of(path, self._layers) == layer:
                    stack.enter_context(_plain(self._model.get_submodule(path), self._values(path, found)))
            yield

    def described(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """The weights that were read, with the formats in which they are really stored."""
        return {
            name: storage.of(weight) if (storage := self._storage(weight.name)) else weight
            for name, weight in weights.items()
        }

    def unloaded(self, keys: Iterable[str]) -> list[str]:
        """A weight counts as not found if any of its parts was not."""
        owners = ((key, key.rpartition(".")[0]) for key in keys)
        return [
            f"{owner}.weight" if owner in self.by_path and not key.endswith(".bias") else key
            for key, owner in owners
        ]

    def _has_unread_weights(self) -> bool:
        return any(
            parameter.dtype not in PLAIN_FLOATS and path.rpartition(".")[0] not in self.by_path
            for path, parameter in self._model.named_parameters()
        )

    def notes(self) -> Iterator[Note]:
        if self._has_unread_weights():
            yield Note("weights", "Some weights that transformers keeps quantised were not read.")
        if any(found.probed for found in self.by_path.values()):
            yield PROBED
        if self._scaled.places and not self.by_path:
            yield Note(
                "kernels", "transformers dequantised the weights as it loaded: no quantised kernel ran."
            )

    def _values(self, path: str, found: Quantized) -> torch.Tensor:
        with _fitting(self._folder, path):
            return found.dequantize().detach().to(self._dtype)

    def _storage(self, name: str) -> Storage | None:
        owner, _, kind = name.rpartition(".")
        if "*" in owner:  # of experts that were stacked
            owner = next((path for path in self.by_path if fnmatchcase(path, owner)), owner)
        if kind == "weight" and owner in self.by_path:
            return self.by_path[owner].storage
        return self._declared if name in self._scaled else None


@contextmanager
def _plain(module: nn.Module, weight: torch.Tensor) -> Iterator[None]:
    kept = {"weight": nn.Parameter(weight, requires_grad=False)}
    kept |= {name: parameter for name, parameter in module._parameters.items() if name == "bias"}
    own_class = type(module)
    with substituted(vars(module), "_parameters", kept):
        try:
            if hasattr(own_class, "weight"):  # a property, which would hide the parameter
                module.__class__ = nn.Linear
            yield
        finally:
            module.__class__ = own_class
