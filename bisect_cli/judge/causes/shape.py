"""How an error lies over heads, channels and positions, for when no cause is confirmed."""

from __future__ import annotations

import numpy as np

from bisect_cli.judge.causes.hypothesis import Sample, listed
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.names import BY_HEAD

MOST = 0.95  # of the squared error
STANDS_OUT = 30  # times the squared error of the median head or channel


def shape(context: FaultContext, sample: Sample) -> str:
    whole, rows = context.compared, sample.rows
    failing, judged = whole.failing, ~np.isnan(whole.errors)
    where = f"in {failing.sum():,} of {judged.sum():,} rows ({listed('position', np.unique(whole.positions[failing]))})"
    if whole.steps[failing].all() and not whole.steps[judged].all():
        where += ", only in decode"
    actual = rows.actual[sample.failing]
    gaps = (actual - rows.expected[sample.failing]) / rows.scale[sample.failing, None]
    lost = ~np.isfinite(gaps)
    squares = (lost if lost.any() else np.square(gaps)).sum(0)
    parts = [f"{'values are not finite' if lost.any() else 'the error is'} {where}"]
    size = context.spec.head_dim if context.spec and rows.tensor in BY_HEAD else len(squares)
    if size < len(squares) and len(squares) % size == 0:
        parts.append(_holders("head", squares.reshape(-1, size).sum(1))[0])
    words, channels = _holders("channel", squares)
    parts.append(words + ("" if actual[:, channels].any() else f", where {sample.who} has zeros"))
    return "; ".join(parts)


def _holders(noun: str, squares: np.ndarray) -> tuple[str, np.ndarray]:
    order = np.argsort(-squares, kind="stable")
    count = int(np.searchsorted(np.cumsum(squares[order]), MOST * squares.sum())) + 1
    floor = max(STANDS_OUT * squares[order[len(order) // 2]], squares[order[count - 1]] / STANDS_OUT)
    chosen = np.flatnonzero(squares > floor)
    if count > len(chosen):
        return f"spread over the {len(squares):,} {noun}s", order
    return f"nearly all in {listed(noun, chosen)} of {len(squares):,}", chosen
