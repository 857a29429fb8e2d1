"""Finds where a side's dequantised weights belong in the reference, so that it can compute with them.

They are placed by their values, row by row. So it does not matter what the side calls a weight, nor whether it has
stacked, split, fused, transposed or permuted it. The reference must not inherit a fault, so a matrix is left out
if the weights stage would fail it. For a fused matrix, which that stage cannot compare, this is the only check.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.distance import median, norms
from bisect_hooks.core.formats import integer_format, quantization_step, widen
from bisect_hooks.core.storage import CommonFactor, storage_error
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.reference.deferred import without_copying

_COLUMNS = 128  # by which rows are told apart
_PROBES = 4  # rows by which a matrix is looked for
_BLOCK = 1024  # rows that are looked for at a time
_MOST_FUSED = 6  # matrices of the checkpoint in one of the side's
_FURTHEST = 0.7  # of a row's length, whatever the format; unrelated rows are 1.4 apart


@dataclass(frozen=True)
class Placement:
    """The side's `rows` take the place of the rows `index` in one matrix of a parameter."""

    parameter: Any
    transposed: bool
    matrix: int
    index: slice | torch.Tensor
    rows: torch.Tensor


@dataclass(frozen=True)
class _Home:
    """The matrix of a parameter in which some of the side's rows were found."""

    parameter: Any
    matrix: int
    values: torch.Tensor  # [row, column]: the checkpoint's
    row: int  # the first of those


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
            if found := _place(rows.T if turned else rows, parameters, transposed, limit):
                placements = [found]
                break
        else:
            placements, turned = _place_fused(rows, parameters, limit), False
        if weight.quantizer:  # it may have calibrated. The weights stage judges its work group by group.
            yield from placements
            continue
        for each in placements:
            true = _matrices(parameters[each.parameter], each.transposed)[each.matrix][each.index]
            pair = (each.rows.T, true.T) if turned else (each.rows, true)
            if _is_only_rounded(*pair, weight.format):
                yield each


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
    probes = rows[:, :_COLUMNS].norm(dim=1).topk(min(_PROBES, len(rows))).indices
    home = _home_of(rows[probes], parameters, transposed, limit)
    if home is None or len(rows) > len(home.values):
        return None
    first = max(home.row - int(probes[0]), 0)
    index: Any = slice(first, first + len(rows))
    if not _is_near(rows, home.values[index], limit):
        _, index = _nearest(rows, home.values)
        if not _is_near(rows, home.values[index], limit):
            return None
    return Placement(home.parameter, transposed, home.matrix, index, rows)


def _place_fused(rows: torch.Tensor, parameters: Mapping[Any, torch.Tensor], limit: float) -> list[Placement]:
    """The rows come from several matrices, in any order."""
    lengths = rows[:, :_COLUMNS].norm(dim=1)
    homes: list[_Home] = []
    gaps = torch.full_like(lengths, torch.inf)
    owners, places = torch.zeros((2, len(rows)), dtype=torch.long)  # [row]: which home, and the row there
    for _ in range(_MOST_FUSED):
        excess = gaps - limit * lengths
        left = ((excess > 0) & (lengths > 0)).nonzero()[:, 0]
        if not len(left):
            break
        # The furthest row may be a wrong one, which must not end the search for the other parts.
        probes = [left[excess[left].argmax()], *left[:: max(len(left) // _PROBES, 1)], left[-1]]
        found = (_home_of(rows[row : row + 1], parameters, False, limit) for row in probes)
        home = next(filter(None, found), None)
        if home is None:
            break
        new_gaps, new_places = _nearest(rows, home.values)
        nearer = new_gaps < gaps
        gaps[nearer], owners[nearer], places[nearer] = new_gaps[nearer], len(homes), new_places[nearer]
        homes.append(home)
    strays = gaps > 2 * limit * lengths.clamp(min=lengths.median())
    placements = []
    for number, home in enumerate(homes):
        own = (owners == number) & ~strays
        # A row that is near none is wrong, and may be from any matrix that now lacks one.
        lacks_rows = bool(strays.any()) and int(own.sum()) < len(home.values)
        if own.any() and not lacks_rows and _is_near(rows[own], home.values[places[own]], limit):
            placements.append(Placement(home.parameter, False, home.matrix, places[own], rows[own]))
    return placements


def _home_of(
    probes: torch.Tensor, parameters: Mapping[Any, torch.Tensor], transposed: bool, limit: float
) -> _Home | None:
    """Where these few rows are, if any parameter has rows that are near them."""
    candidates = []
    for parameter, stored in parameters.items():
        if stored.ndim > 1 and (matrices := _matrices(stored, transposed)).shape[2] == probes.shape[1]:
            gaps, places = _nearest(probes, matrices[..., :_COLUMNS].flatten(0, 1))
            candidates.append((float(gaps.mean()), int(places[0]), parameter, matrices))
    if not candidates:
        return None
    gap, row, parameter, matrices = min(candidates, key=lambda candidate: candidate[0])
    if gap > limit * float(probes[:, :_COLUMNS].norm(dim=1).mean()):
        return None
    number, row = divmod(row, matrices.shape[1])
    return _Home(parameter, number, matrices[number], row)


def _matrices(values: torch.Tensor, transposed: bool) -> torch.Tensor:
    """A view [matrix, row, column]."""
    matrices = values.reshape(-1, *values.shape[-2:])
    return matrices.mT if transposed else matrices


def _nearest(rows: torch.Tensor, among: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, going by its first columns: the distance to the nearest, and its index."""
    starts = among[:, :_COLUMNS].float()
    blocks = rows[:, :_COLUMNS].split(_BLOCK)
    nearest = [torch.cdist(block, starts).nan_to_num(torch.inf).min(dim=1) for block in blocks]
    return torch.cat([each.values for each in nearest]), torch.cat([each.indices for each in nearest])


def _is_near(rows: torch.Tensor, own: torch.Tensor, limit: float) -> bool:
    if rows.shape != own.shape:
        return False
    gaps = torch.cat([(a - b).norm(dim=1) for a, b in zip(rows.split(_BLOCK), own.split(_BLOCK))])
    lengths = rows.norm(dim=1)
    return bool(
        (gaps <= 2 * limit * lengths.clamp(min=lengths.median())).all()
        and gaps.norm() <= limit * lengths.norm()
    )


def _is_only_rounded(rows: torch.Tensor, true: torch.Tensor, format: str) -> bool:
    """Both lie as the side stores them, since a format's groups run along the rows."""
    blocks = []
    for own_block, true_block in zip(rows.split(_BLOCK), true.split(_BLOCK)):
        own, due = own_block.numpy(), true_block.float().numpy()
        blocks.append([norms(due), norms(own), norms(own - due), storage_error(due, format)])
    true_lengths, lengths, gaps, honest = (np.concatenate(each) for each in zip(*blocks))
    is_scaled = CommonFactor.of(true_lengths, lengths, gaps).failing
    return bool((gaps <= np.maximum(honest, median(honest))).all()) and not is_scaled
