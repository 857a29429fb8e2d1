"""Lets the reference compute with a side's dequantised weights, and knows which roundings it then does not repeat."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from bisect_hooks.core.formats import coarsest, integer_format, widen
from bisect_hooks.core.names import TOWER
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Fingerprint, Weight
from bisect_hooks.engines.reference.by_name import holding_by_name
from bisect_hooks.engines.reference.layer_files import layer_file
from bisect_hooks.engines.reference.placement import Placement, place, with_placements
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.towers.structure import Part


class HeldWeights:
    """What the reference knows of the weights that a side computed with."""

    def __init__(
        self, side: Trace, folder: str | None, stored: StoredWeights, model: Any, layout: Layout
    ) -> None:
        """`folder` is as in `Replaying.weights`."""
        self._folder, self._stored = folder, stored
        self._by_name = partial(holding_by_name, model, layout, stored)
        self._runs_torch = side.manifest.description.engine == "torch"
        self._prints = side.manifest.weights_by_layer()
        self._placed: dict[nn.Module, dict[nn.Parameter, list[Placement]]] = {}

    def input_format(self, layer: int | None) -> str:
        """The coarsest format to which a layer's kernels round their inputs."""
        return coarsest(held.input_format or "float32" for held in self._prints.get(layer, {}).values())

    def unknown_format(self, layer: int | None) -> str:
        """The coarsest rounding of a layer's weights that the reference does not repeat.

        It loosens every product of the layer, so a float format counts only if it holds most of the values.
        """
        sizes: Counter[str] = Counter()
        for held in self._prints.get(layer, {}).values():
            sizes[self._unrepeated(held)] += math.prod(held.shape)
        return coarsest(
            name for name, size in sizes.items() if integer_format(name) or 2 * size > sizes.total()
        )

    def rounding_of(self, tensor: str) -> str:
        """For a tensor outside the layers: the coarsest rounding by its weight that the reference does not repeat."""
        held = self._prints.get(None, {}).get(tensor)
        if held is None:
            return "float32"
        return coarsest([held.input_format or "float32", self._unrepeated(held)])

    def _unrepeated(self, held: Fingerprint) -> str:
        """The reference has the checkpoint's floats, and the quantised values of a side that is no recording."""
        repeated = self._folder if integer_format(held.format) else held.format in self._stored.formats
        return "float32" if repeated else held.format

    def in_place(self, layer: int | None, module: nn.Module) -> AbstractContextManager[None]:
        if self._runs_torch and (weights := self._weights(layer, module)):
            return self._by_name(layer, module, weights)
        if module not in self._placed:
            self._placed[module] = {}
            for weight in self._weights(layer, module).values():
                for found in place(weight, self._stored.of(module)):
                    self._placed[module].setdefault(found.parameter, []).append(found)
        placed, stored = self._placed[module], self._stored.of(module)
        return self._stored.holding({p: with_placements(stored[p], own) for p, own in placed.items()})

    def _weights(self, layer: int | None, module: nn.Module) -> dict[str, Weight]:
        file = layer_file(self._folder, layer)
        if file is None:
            return {}
        # A tied table may be quantised once for looking up, and in another way for the logits.
        other = "logits" if isinstance(module, nn.Embedding) else "embed"
        return {
            name: Weight(**{**json.loads(fields), "values": file[name]})
            for name, fields in file.metadata.items()
            if name != other
        }


def tower_values(
    folder: str | None, parameters: Mapping[str, nn.Parameter]
) -> dict[nn.Parameter, torch.Tensor]:
    """A tower's weights have been matched already, so they are placed by name. `parameters` are by path."""
    file = layer_file(folder, None)
    if file is None:
        return {}
    return {
        parameter: torch.tensor(widen(file[TOWER + name]))
        for name, parameter in parameters.items()
        if tuple(file.shapes.get(TOWER + name, ())) == tuple(parameter.shape) != ()
    }


def projection_values(folder: str | None, parts: Sequence[Part]) -> dict[nn.Parameter, torch.Tensor]:
    """Of the decoder's modules that read the encoder. They run with it, but their weights are in the layers' files."""
    values = {}
    for part in parts:
        file = layer_file(folder, part.layer)
        if file is None:
            continue
        parameter = part.module.get_parameter("weight")
        for name, fields in file.metadata.items():
            if json.loads(fields)["name"] == f"{part.path}.weight" and file.shapes[name] == parameter.shape:
                values[parameter] = torch.tensor(widen(file[name]))
    return values
