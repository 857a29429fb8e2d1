"""Finds where a side's dequantised weights belong in the reference, so that it can compute with them.

They are placed by their values, row by row. So it does not matter what the side calls a weight, nor whether it has
stacked, split, fused, transposed or permuted it. A row that is further from the checkpoint's than its format
explains is never used: the reference must not inherit a fault.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from bisect_hooks.core.formats import coarsest, integer_format, quantization_step, widen
from bisect_hooks.core.names import TOWER
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Fingerprint, Weight
from bisect_hooks.engines.reference.by_name import holding_by_name
from bisect_hooks.engines.reference.deferred import without_copying
from bisect_hooks.engines.reference.layer_files import layer_file
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.towers.structure import Part

_COLUMNS = 128  # by which rows are told apart
_PROBES = 4  # rows by which a matrix is looked for
_BLOCK = 1024  # rows that are looked for at a time
_FURTHEST = 0.7  # of a row's length, whatever the format; unrelated rows are 1.4 apart


@dataclass(frozen=True)
class Placement:
    """The side's `rows` take the place of the rows `index` in one matrix of a parameter."""

    parameter: Any
    transposed: bool
    matrix: int
    index: slice | torch.Tensor
    rows: torch.Tensor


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
        """The coarsest rounding of a layer's weights that the reference does not repeat."""
        return coarsest(map(self._unrepeated, self._prints.get(layer, {}).values()))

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


def place(weight: Weight, parameters: Mapping[Any, torch.Tensor]) -> Iterator[Placement]:
    """`parameters` have the checkpoint's values."""
    grid = integer_format(weight.format)
    if grid is None or weight.values.ndim < 2:
        return
    for matrix in widen(weight.values).reshape(-1, *weight.values.shape[-2:]):
        # A step is 3.5 times the mean error of rounding.
        step = float(np.linalg.norm(quantization_step(matrix[:_BLOCK], *grid)))
        limit = min(step / max(float(np.linalg.norm(matrix[:_BLOCK])), 1e-30), _FURTHEST)
        rows = without_copying(matrix)
        for turned, transposed in product((False, True), repeat=2):
            found = _place(rows.T if turned else rows, parameters, transposed, limit)
            if found:
                yield found
                break


def with_placements(stored: torch.Tensor, placements: list[Placement]) -> torch.Tensor:
    """A parameter's values with the side's rows in them. A vocabulary's table is not copied."""
    first = placements[0]
    if isinstance(first.index, slice) and not first.transposed and first.rows.shape == stored.shape:
        return first.rows
    values = stored.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for each in placements:
        _matrices(values, each.transposed)[each.matrix][each.index] = each.rows
    return values


def _place(
    rows: torch.Tensor,
    parameters: Mapping[Any, torch.Tensor],
    transposed: bool,
    limit: float,
) -> Placement | None:
    starts = rows[:, :_COLUMNS]
    probes = starts.norm(dim=1).topk(min(_PROBES, len(rows))).indices
    candidates = []
    for parameter, stored in parameters.items():
        if stored.ndim > 1 and (matrices := _matrices(stored, transposed)).shape[2] == rows.shape[1]:
            gaps, places = _nearest(starts[probes], matrices[..., :_COLUMNS].flatten(0, 1))
            candidates.append((float(gaps.mean()), int(places[0]), parameter, matrices))
    if not candidates:
        return None
    gap, row, parameter, matrices = min(candidates, key=lambda candidate: candidate[0])
    if gap > limit * float(starts[probes].norm(dim=1).mean()):
        return None
    number, row = divmod(row, matrices.shape[1])
    own, first = matrices[number], max(row - int(probes[0]), 0)
    index: Any = slice(first, first + len(rows))
    if not _is_near(rows, own[index], limit):
        index = torch.cat([_nearest(block, own[:, :_COLUMNS])[1] for block in starts.split(_BLOCK)])
        if not _is_near(rows, own[index], limit):
            return None
    return Placement(parameter, transposed, number, index, rows)


def _matrices(values: torch.Tensor, transposed: bool) -> torch.Tensor:
    """A view [matrix, row, column]."""
    matrices = values.reshape(-1, *values.shape[-2:])
    return matrices.mT if transposed else matrices


def _nearest(rows: torch.Tensor, among: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    nearest = torch.cdist(rows, among.float()).nan_to_num(torch.inf).min(dim=1)
    return nearest.values, nearest.indices


def _is_near(rows: torch.Tensor, own: torch.Tensor, limit: float) -> bool:
    if rows.shape != own.shape:
        return False
    gaps = torch.cat([(a - b).norm(dim=1) for a, b in zip(rows.split(_BLOCK), own.split(_BLOCK))])
    lengths = rows.norm(dim=1)
    return bool(
        (gaps <= 2 * limit * lengths.clamp(min=lengths.median())).all()
        and gaps.norm() <= limit * lengths.norm()
    )
