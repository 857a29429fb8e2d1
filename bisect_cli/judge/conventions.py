"""Tells a folded constant from a fault.

A healthy engine may fold the attention scale into `q`, or a norm's weight into the next linears. Then one tensor
is off, and a later one of the same block is off in the way that undoes it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import numpy as np

from bisect_cli.judge.allowance import operands
from bisect_cli.judge.rows import Compared
from bisect_hooks.core.distance import median
from bisect_hooks.core.names import ATTENTION_BLOCK, MLP_BLOCK

UNDONE = 0.5  # leaving the inside alone must at least halve the error at an end
GROSS = 0.2  # a rescaling this large, with a failing end after it, is taken for a fold whatever the end does

Judged = Mapping[str, Compared]


def folded(
    judged: Judged, made: Collection[str], without: Callable[[frozenset[str]], Judged]
) -> frozenset[str]:
    """The tensors to leave out of the replay, so that their blocks are judged at the end.

    `made` is every tensor of the layer, and `without(names)` judges the layer again with those left out.
    """
    inside: frozenset[str] = frozenset()
    for block in (ATTENTION_BLOCK, MLP_BLOCK):
        for start in block:
            failing = [name for name in block if name in judged and judged[name].failing.any()]
            ends = [name for name in failing if start in _upstream(name, made)]
            if start not in failing or not ends:
                continue
            between = {
                name for end in ends for name in _upstream(end, made) if start in _upstream(name, made)
            }
            trial = inside | {start} | (between - set(ends))
            again = without(trial)
            undone = any(median(again[end].errors) < UNDONE * median(judged[end].errors) for end in ends)
            if undone or (_is_gross_rescaling(judged[start]) and start in ("q", "q_norm", "q_rope")):
                inside, judged = trial, again
    return inside


def _upstream(tensor: str, made: Collection[str]) -> set[str]:
    return {name for operand in operands(tensor, made) for name in (operand, *_upstream(operand, made))}


def _is_gross_rescaling(compared: Compared) -> bool:
    rows = np.isfinite(compared.errors)
    expected, actual = compared.expected[rows], compared.actual[rows]
    factor = float(np.vdot(expected, actual)) / max(float(np.vdot(expected, expected)), 1e-30)
    return abs(factor - 1) > GROSS and compared.reproduced_by(factor * compared.expected)
