"""The KV cache by position: does it still hold what was written, and is that still current?"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bisect_cli.judge.allowance import BLOCK_ROUNDINGS, ROUNDINGS
from bisect_cli.judge.drift import FIRST_ROUNDINGS, GROSS, JUMP
from bisect_cli.judge.rows import Compared
from bisect_hooks.core.distance import FLOOR, distance, median, norms, scales
from bisect_hooks.core.formats import coarsest, roundoff
from bisect_hooks.core.history import History
from bisect_hooks.core.storage import storage_error
from bisect_hooks.core.types import Rows

Part = tuple[np.ndarray, ...]  # steps, positions, expected, actual, scale and allowances of some rows


def check_cache(layer: int, tensor: str, history: History, made: Compared | None = None) -> Compared | None:
    """Each entry that changed, beside what was last written or read there. None if the cache was not read.

    `made` is the referee's version of what was written, for a side that did not record it. Losing the oldest
    positions is eviction, for `attn` to judge; any other missing position counts as a row of zeros.
    """
    if not history.cached:
        return None
    state, parts = history.blank(), []
    written = coarsest(piece.format for piece in history.written)
    for step in history.steps():
        extra = np.zeros(history.length)
        if made is not None and made.expected.shape[1] == history.width:
            rows = made.steps == step
            state[made.positions[rows]], extra[made.positions[rows]] = (
                made.expected[rows],
                made.allowances[rows],
            )
        pieces, new = history.cached_at(step), history.write(state, step)
        if len(pieces) == 1 and _holds_all_unchanged(pieces[0], new):
            continue
        held = np.zeros(history.length, bool)
        for piece in pieces:
            held[piece.positions if piece.held is None else piece.held] = True
        newest = max([*new[-1:], *np.flatnonzero(held)[-1:]], default=-1)
        holes = np.flatnonzero((~held & (np.cumsum(held) > 0))[: newest + 1])
        positions = np.unique(np.concatenate([holes, *(piece.positions for piece in pieces)]))
        expected = state[positions]
        history.read_back(state, step)
        if len(positions):
            actual = np.where(held[positions, None], state[positions], np.float32(0))
            scale = np.maximum(norms(expected), max(median(norms(state)), 1e-30))
            format = coarsest(piece.format for piece in pieces)
            honest = storage_error(expected, format) / scale if format != written else 0.0
            allowances = np.maximum(np.nan_to_num(honest + extra[positions]), FLOOR)
            parts.append((np.full(len(positions), step), positions, expected, actual, scale, allowances))
    return _joined(layer, tensor, parts, history)


def _holds_all_unchanged(cached: Rows, written: np.ndarray) -> bool:
    """The usual step, which needs no closer look: no entry changed, and none is missing up to the newest."""
    held = cached.held
    if len(cached.positions) or held is None or not len(held):
        return False
    return held[-1] - held[0] + 1 == len(held) and (not len(written) or written[-1] <= held[-1])


def check_stale(layer: int, kept: History, keys: History, values: History) -> Compared | None:
    """Keys that one side `kept`, though the other has recomputed them (`keys`, `values`) and got new ones.

    Recomputing moves every row a little, by rounding. Values are not rotated, so their movement measures that.
    """
    recomputing = {piece.site.step for piece in keys.written if piece.site.step and len(piece.positions) > 1}
    if not recomputing or kept.width != keys.width or not values.written:
        return None
    u, parts = roundoff(coarsest(piece.format for piece in (*keys.written, *kept.written))), []
    states = keys.blank(), values.blank(), kept.blank()
    for step in range(max(recomputing) + 1):
        if step in recomputing:
            old_keys, old_values = states[0].copy(), states[1].copy()
        rewritten = keys.write(states[0], step)
        values.write(states[1], step)
        positions = np.setdiff1d(rewritten, kept.write(states[2], step))
        if step in recomputing and len(positions):
            scale, value_scale = (scales(norms(state[positions])) for state in states[:2])
            noise = distance(old_values[positions], states[1][positions], value_scale)
            before = distance(old_keys[positions], states[2][positions], scale)
            allowances = (
                before + ROUNDINGS * np.maximum(noise, median(noise)) + max(BLOCK_ROUNDINGS * u, FLOOR)
            )
            rows = np.full(len(positions), step), positions, states[0][positions], states[2][positions]
            parts.append((*rows, scale, np.nan_to_num(allowances, nan=np.inf, posinf=np.inf)))
    return _joined(layer, "k_cache", parts, kept)


def check_inherited(layer: int, tensor: str, own: History, other: History) -> Compared | None:
    """Entries that a prefill found in its cache and did not compute (prefix caching), beside the other side's.

    Nothing of this request can vouch for them, so they may be as far off as the entries that it did compute.
    """
    if not own.written or not own.cached or own.width != other.width:
        return None
    written = own.write(own.blank(), 0)
    held = own.read_back(own.blank(), 0)
    positions = held[held < written.min()] if len(written) else written
    if not len(positions):
        return None
    expected, actual = other.at(0), own.at(0)
    scale = scales(norms(expected))
    computed = np.nan_to_num(distance(expected[written], actual[written], scale[written]), posinf=GROSS)
    u = roundoff(coarsest(piece.format for piece in (*own.cached, *other.written, *other.cached)))
    allowances = np.full(len(positions), np.clip(JUMP * computed.max() + FIRST_ROUNDINGS * u, FLOOR, GROSS))
    rows = 0 * positions, positions, expected[positions], actual[positions], scale[positions]
    return _joined(layer, tensor, [(*rows, allowances)], own)


def _joined(layer: int, tensor: str, parts: Sequence[Part], history: History) -> Compared:
    none, empty = np.zeros(0, np.int64), np.zeros((0, history.width), np.float32)
    columns = zip((none, none, empty, empty, none, none), *parts)
    steps, positions, expected, actual, scale, allowances = (np.concatenate(column) for column in columns)
    errors, format = distance(expected, actual, scale), coarsest(piece.format for piece in history.cached)
    return Compared(layer, tensor, steps, positions, expected, actual, scale, errors, allowances, format)
