"""Which keys one row saw, worked out from its output.

A head's output is a weighted mean, so over the keys that it saw, weight * (value - output) sums to zero. That is
one equation for each channel, and one unknown for each key: seen or not, the same in every head.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.causes.attention import Attention

CHANNELS_PER_CHOICE = 4  # with fewer, some choice of keys would fit any output
MOST_FLIPS = 12


@dataclass(frozen=True)
class Sight:
    seen: np.ndarray  # [key]
    blanks: int = 0  # slots whose key and value are zero


class Row:
    def __init__(self, attention: Attention, row: int, actual: np.ndarray) -> None:
        spec, scores = attention.spec, attention.scores[row].astype(np.float64)
        self._known, self._expected, self._position = (
            attention.known[row],
            attention.mask[row],
            int(attention.positions[row]),
        )
        top = np.where(self._known, scores, -np.inf).max(1, keepdims=True)
        self._weights = np.where(self._known, np.exp(scores - top), 0).T  # [key, head]
        self._blank = np.exp(np.minimum(-top[:, 0], 200))  # [head]: the weight of a score of zero
        self._actual = actual.reshape(spec.heads, -1).astype(np.float64)
        values = np.repeat(attention.values_of(row), spec.heads // spec.kv_heads, axis=0).swapaxes(0, 1)
        self._pulls = self._weights[..., None] * (values - self._actual)  # [key, head, channel]

    def misfit_by_window(self) -> np.ndarray:
        """[window - 1]: the squared error if the row saw that many positions, its own the last."""
        pulls, weights = (np.cumsum(x[self._position :: -1], axis=0) for x in (self._pulls, self._weights))
        return _finite((np.einsum("khc,khc->kh", pulls, pulls) / weights**2).sum(1))

    def output(self, sight: Sight) -> np.ndarray:
        pull, weight = self._sums(sight)
        return (self._actual + pull / weight[:, None]).ravel()

    def fit(self) -> Sight:
        ages = self._position - np.arange(len(self._known))
        recent = self._known & (ages >= 0) & (ages <= np.argmin(self.misfit_by_window()))
        starts = [Sight(self._expected), Sight(recent), self._with_blanks(self._expected), *self._solved()]
        sight = min(starts, key=self._misfit)
        lengths = np.einsum("khc,khc->kh", self._pulls, self._pulls)
        for _ in range(min(MOST_FLIPS, self._actual.size // (2 * CHANNELS_PER_CHOICE))):
            pull, weight = self._sums(sight)
            signs = np.where(sight.seen, -1.0, 1.0)[:, None]
            squares = (pull**2).sum(1) + 2 * signs * np.einsum("khc,hc->kh", self._pulls, pull) + lengths
            after = _finite((np.abs(squares) / (weight + signs * self._weights) ** 2).sum(1))
            seen = sight.seen.copy()
            seen[np.argmin(np.where(self._known, after, np.inf))] ^= True
            better = min(Sight(seen), self._with_blanks(seen), key=self._misfit)
            if not self._misfit(better) < 0.9 * self._misfit(sight):  # a smaller gain only fits the rounding
                break
            sight = better
        return sight

    def _solved(self) -> list[Sight]:
        """By least squares, where the keys are few enough for that to decide."""
        keys = np.flatnonzero(self._known)
        if len(keys) * CHANNELS_PER_CHOICE > self._actual.size or len(keys) > 256:
            return []
        pulls = self._pulls[keys].reshape(len(keys), -1)
        blank = -(self._blank[:, None] * self._actual).ravel()
        shares = self._weights[keys].sum(1)
        found = []
        for columns in (pulls, np.vstack([pulls, blank])):
            if not np.isfinite(columns).all():
                continue
            # The equations leave a common factor open, so the keys' total weight is pinned.
            amounts = np.linalg.lstsq(
                columns @ columns.T, np.pad(shares, (0, len(columns) - len(keys))), 1e-15
            )[0]
            amounts = amounts[: len(keys)] / amounts[np.argmax(np.abs(amounts[: len(keys)]) * shares)]
            seen = np.zeros_like(self._known)
            seen[keys[amounts > 0.5]] = True
            found += [Sight(seen), self._with_blanks(seen)]
        return found

    def _with_blanks(self, seen: np.ndarray) -> Sight:
        pull, weight = self._sums(Sight(seen))
        each, wanted = (self._blank / weight)[:, None] * self._actual, pull / weight[:, None]
        count = np.nan_to_num(np.vdot(each, wanted) / np.vdot(each, each))
        return Sight(seen, int(np.clip(np.rint(count), 0, 1 << 20)))

    def _sums(self, sight: Sight) -> tuple[np.ndarray, np.ndarray]:
        blank = sight.blanks * self._blank
        pull = np.tensordot(sight.seen.astype(np.float64), self._pulls, 1) - blank[:, None] * self._actual
        return pull, sight.seen @ self._weights + blank

    def _misfit(self, sight: Sight) -> float:
        if not sight.seen.any():
            return np.inf
        return float(_finite(np.square(self.output(sight) - self._actual.ravel()).sum()))


def _finite(misfits: np.ndarray) -> np.ndarray:
    return np.nan_to_num(misfits, nan=np.inf, posinf=np.inf)
