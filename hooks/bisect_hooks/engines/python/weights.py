"""A port's weights and operations under its own names, for `match` to pair with the referee's."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from bisect_hooks.capture.modules import INPUT, library_of
from bisect_hooks.capture.pieces import is_torch
from bisect_hooks.capture.reader import Reader
from bisect_hooks.core.formats import STORED
from bisect_hooks.core.tap import HOST
from bisect_hooks.core.types import Operation, Weight


def parameters_of(module: Any) -> dict[str, Any]:
    """The arrays of floats in a torch, NNX or Linen module, by path."""
    library = library_of(module)
    if library == "torch.nn":
        found = dict(module.named_parameters())
    elif library == "flax.nnx":
        nnx = sys.modules[library]
        nodes = nnx.iter_graph(module)
        found = {".".join(map(str, path)): node[...] for path, node in nodes if isinstance(node, nnx.Param)}
    elif library == "flax.linen":
        from flax.traverse_util import flatten_dict

        found = flatten_dict(sys.modules[library].meta.unbox(module.variables.get("params", {})), sep=".")
    else:
        found = {}
    return {path: array for path, array in found.items() if "float" in str(array.dtype)}


def read_weights(parameters: Mapping[str, Any], reader: Reader, layer: int | None) -> dict[str, Weight]:
    found = {}
    for path, array in parameters.items():
        if (place := reader.place(path))[0] != layer:
            continue
        if is_torch(array):
            from bisect_hooks.engines.torch.arrays import TORCH

            values = TORCH.take(array.detach(), None)
        else:
            values = HOST.take(array, None)
        is_flax_linear = path.endswith(".kernel") and values.ndim == 2
        found[_key(*place)] = Weight(values.T if is_flax_linear else values, STORED[values.dtype], path)
    return found


def operations_of(parameters: Mapping[str, Any], reader: Reader) -> Iterator[Operation]:
    """Each module that was seen to run. A weight is that of the innermost one round it."""
    modules = dict.fromkeys(name.removesuffix(INPUT) for name in reader.unnamed)
    weights: dict[str, list[str]] = {}
    for path in parameters:
        owner = path
        while owner and owner not in modules:
            owner = owner.rpartition(".")[0]
        weights.setdefault(owner, []).append(_key(*reader.place(path)))
    for path in modules:
        output, input = reader.unnamed.get(path), reader.unnamed.get(path + INPUT)
        yield Operation(*reader.place(path), output, input, tuple(weights.get(path, ())))


def _key(layer: int | None, path: str) -> str:
    """A parameter that the layer or the model holds itself may be called `gate` or `embed`, and be neither."""
    return path if "." in path else f"own.{path}"
