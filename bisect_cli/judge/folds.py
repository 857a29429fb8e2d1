"""Folds into the true weights what AWQ or SmoothQuant folded into a side's.

They divide each channel of one weight by a scale, and multiply the weights that read that channel by the same. The
model computes what it did, but no weight is like its original. So the scales are estimated and folded into the true
weights too. Those are then still the true model, and the side's weights can be held to them one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bisect_hooks.core.formats import integer_format, widen
from bisect_hooks.core.names import LINEARS, NORMS
from bisect_hooks.core.types import Weight

_READERS = {
    "attn_norm": ("q", "k", "v"),
    "mlp_norm": ("router", "gate", "up"),
    "v": ("attn_out",),
    "up": ("mlp_out",),
}
_BIAS_AGREES = 0.2  # a bias tells the scale exactly, and is believed where a row's estimate is this near

Fails = Callable[[str, Weight], bool]  # whether the side's weight of that name is too far from this one


@dataclass(frozen=True)
class _Fold:
    maker: str
    readers: tuple[str, ...]
    channels: np.ndarray | None  # [reader's column]: the maker's channel, where heads share them
    offset: float  # that a norm adds to its weight

    def of_maker(self, true: Mapping[str, Weight], scales: np.ndarray) -> dict[str, Weight]:
        weight, bias = true[self.maker], f"{self.maker}.bias"
        by_row = scales if weight.values.ndim == 1 else scales[..., None]
        folded = {
            self.maker: replace(weight, values=(widen(weight.values) + self.offset) / by_row - self.offset)
        }
        if bias in true:
            folded[bias] = replace(true[bias], values=widen(true[bias].values) / scales)
        return folded

    def of_reader(self, weight: Weight, scales: np.ndarray) -> Weight:
        by_column = scales if self.channels is None else scales[self.channels]
        return replace(weight, values=widen(weight.values) * by_column[..., None, :])

    def applied(self, true: Mapping[str, Weight], scales: np.ndarray) -> dict[str, Weight]:
        return self.of_maker(true, scales) | {
            name: self.of_reader(true[name], scales) for name in self.readers
        }


def refolded(
    true: Mapping[str, Weight], actual: Mapping[str, Weight], fails: Fails, norm_offset: float, head_dim: int
) -> dict[str, Weight]:
    """Those of one layer's true weights that change, when they get the scales that the side's weights have."""
    both = [name for name in true if name in actual and true[name].values.shape == actual[name].values.shape]
    changed: dict[str, Weight] = {}
    for fold in _folds({name: true[name] for name in both}, norm_offset, head_dim):
        now = {**true, **changed}
        members = [name for name in (fold.maker, f"{fold.maker}.bias", *fold.readers) if name in both]
        fewest = sum(fails(name, now[name]) for name in members)
        if not fewest:
            continue
        chosen = None
        # Of two that explain as much, the nearer to no fold: a weight that is doubled is not blamed on its reader.
        for scales in sorted(_estimates(fold, now, actual), key=_strength):
            folded = fold.applied(now, scales)
            if (failing := sum(fails(name, folded[name]) for name in members)) < fewest:
                fewest, chosen = failing, scales
        if chosen is not None:
            changed |= fold.applied(now, chosen)
            if fold.maker in NORMS:
                others = [name for name in both if name not in (*LINEARS, "router")]
                changed |= _other_readers(fold, chosen, {name: now[name] for name in others}, fails)
    return changed


def _folds(true: Mapping[str, Weight], norm_offset: float, head_dim: int) -> Iterator[_Fold]:
    for maker, names in _READERS.items():
        # An activation stands between `up` and its reader, unless there is a gate.
        if maker not in true or (maker == "up" and "gate" not in true):
            continue
        values = true[maker].values
        count, channels = values.shape[-1 if values.ndim == 1 else -2], None
        readers = tuple(name for name in names if name in true and true[name].values.ndim > 1)
        widths = {true[name].values.shape[-1] for name in readers}
        if maker == "v" and widths - {count} and head_dim and not (count % head_dim or max(widths) % count):
            heads = np.arange(count).reshape(-1, head_dim)
            channels = np.repeat(heads, max(widths) // count, axis=0).ravel()
        elif widths - {count}:
            continue
        yield _Fold(maker, readers, channels, norm_offset if maker in NORMS else 0.0)


def _estimates(fold: _Fold, true: Mapping[str, Weight], actual: Mapping[str, Weight]) -> list[np.ndarray]:
    """By the maker's rows, and by the readers' columns. Either may be the weight that is wrong."""
    x, y = (widen(weights[fold.maker].values) + fold.offset for weights in (true, actual))
    with np.errstate(all="ignore"):
        by_maker = x / y if x.ndim == 1 else (x * x).sum(-1) / (x * y).sum(-1)
        by_readers = [_by_columns(fold, true[name], actual[name], by_maker.shape) for name in fold.readers]
    estimates = [by_maker, *([np.median(by_readers, axis=0)] if by_readers else [])]
    estimates = [_usable(each, _usable(estimates[-1], 1.0)) for each in estimates]
    bias = f"{fold.maker}.bias"
    if bias in true and bias in actual and integer_format(actual[fold.maker].format):
        with np.errstate(all="ignore"):
            exact = widen(true[bias].values) / widen(actual[bias].values)
        estimates = [np.where(np.abs(exact / each - 1) < _BIAS_AGREES, exact, each) for each in estimates]
    return estimates


def _by_columns(fold: _Fold, true: Weight, actual: Weight, shape: tuple[int, ...]) -> np.ndarray:
    x, y = (widen(w.values).reshape(*shape[:-1], -1, w.values.shape[-1]) for w in (true, actual))
    xy, xx = (np.einsum("...rc,...rc->...c", x, other) for other in (y, x))
    if fold.channels is not None:
        xy, xx = (np.bincount(fold.channels, sums) for sums in (xy, xx))
    return xy / xx


def _usable(scales: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
    return np.where(np.isfinite(scales) & (scales > 0), scales, otherwise).astype(np.float32)


def _strength(scales: np.ndarray) -> float:
    """In whole thirds, so that two estimates of the same scales stay in their order."""
    return round(3 * abs(float(np.median(np.log(scales)))))


def _other_readers(
    fold: _Fold, scales: np.ndarray, true: Mapping[str, Weight], fails: Fails
) -> dict[str, Weight]:
    """Weights with no name of ours, such as a shared expert's, show by their values that they read the norm."""
    found: dict[str, Weight] = {}
    for name, weight in true.items():
        if weight.values.ndim > 1 and weight.values.shape[-1] == len(scales) and fails(name, weight):
            folded = fold.of_reader(weight, scales)
            if not fails(name, folded):
                found[name] = folded
    return found
