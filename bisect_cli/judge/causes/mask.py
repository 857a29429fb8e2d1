"""The positions that a side really attended to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.hypothesis import LEFT_OVER, Hypothesis, Sample, listed, number
from bisect_cli.judge.causes.visibility import Row, Sight
from bisect_cli.judge.results import Attended
from bisect_cli.runs import runs
from bisect_hooks.core.distance import norms

_WINDOW = "Check which layers get a sliding window, its size, and that this attention kernel applies it."
_CAUSAL = "Check how the causal mask is built for this pass."
_SLOTS = "Check that the mask goes by each token's position, and not by its slot in a padded cache."


def masks(sample: Sample, attention: Attention, prompt_length: int) -> Iterator[Hypothesis]:
    search = _Search(sample, attention, prompt_length)
    fitted = False
    for hypothesis in search.rules():
        fitted |= sample.test(hypothesis) is not None
        yield hypothesis
    if not fitted and np.isfinite(sample.rows.actual[sample.failing]).all():
        yield from search.row_by_row()
        yield from search.blind()


@dataclass(frozen=True)
class _Search:
    sample: Sample
    attention: Attention
    prompt_length: int

    def rules(self) -> Iterator[Hypothesis]:
        """Masks that follow one rule in every row."""
        who, ages, window = self.sample.who, self.attention.ages, self.attention.window
        causal, near = ages >= 0, ages < (window or np.inf)
        due = f"a window of {window:,}" if window else "no window"
        if window:
            yield self._rule(f"{who} ignores the sliding window of {window:,}", _WINDOW, causal)
        size, start = self._window_and_start()
        for other in dict.fromkeys((*((window - 1, window + 1) if window else ()), size)):
            claim = f"{who} uses a window of {other:,} where this layer has {due}"
            yield self._rule(claim, _WINDOW, causal & (ages < other), 1)
        newest = self.prompt_length - 1 + self.sample.rows.steps[:, None]
        keys = np.arange(ages.shape[1])
        not_causal = [near]
        if window:  # it may reach both ways, count from the newest token, or be gone too
            not_causal += [np.abs(ages) < window, newest - keys < window, ages < np.inf]
        for mask in not_causal:
            yield self._rule(f"{who}'s attention is not causal", _CAUSAL, mask)
        yield self._rule(f"{who}'s causal mask lets each token see the next", _CAUSAL, near & (ages >= -1))
        yield self._rule(f"{who}'s causal mask hides each token from itself", _CAUSAL, near & (ages >= 1))
        if start:
            claim = f"{who}'s mask hides {listed('position', np.arange(start))}"
            yield self._rule(claim, _SLOTS, causal & near & (keys >= start), 1)

    def row_by_row(self) -> Iterator[Hypothesis]:
        sample, values = self.sample, self.sample.rows.expected.copy()
        sights = self._fill(values, sample.failing)
        if sights:
            sight, due = sights[0], self.attention.mask[sample.first]
            hidden, extra = np.flatnonzero(due & ~sight.seen), np.flatnonzero(sight.seen & ~due)
            parts = []
            if len(hidden):
                parts.append(f"does not see {listed('position', hidden)}")
            if len(extra):
                parts.append(f"also sees {listed('position', extra)}")
            if sight.blanks:
                slots = "slot" if sight.blanks == 1 else "slots"
                parts.append(f"attends to {sight.blanks:,} empty {slots} of padding")
            claim = f"{sample.who} {' and '.join(parts)}: {self._count(sample.first, sight.seen)}"
            if parts:
                yield Hypothesis(
                    "mask", claim, _SLOTS, values, 2, attended=self._attended(sample.first, sight)
                )

    def blind(self) -> Iterator[Hypothesis]:
        """With every key masked, softmax weighs all slots alike, whatever the padding holds.

        The output is then the same for every query, and a step moves it by its new value over the number of slots.
        """
        sample, attention, spec = self.sample, self.attention, self.attention.spec
        heads = sample.rows.actual.reshape(len(sample.index), spec.kv_heads, -1, spec.head_dim)
        means, grouped = heads.mean(2), spec.heads > spec.kv_heads
        spread = norms((heads - means[:, :, None]).reshape(len(heads), -1))
        alike = spread < sample.rows.allowances * norms(sample.rows.actual)
        rows = sample.failing[alike[sample.failing]]
        if not alike[sample.first] or (not grouped and len(rows) < 2):
            return
        sums = np.stack([attention.values_of(row).sum(1, dtype=np.float64) for row in rows])
        moved, added = means[rows] - means[rows].mean(0), sums - sums.mean(0)
        share = float(np.nan_to_num(np.vdot(moved, added) / np.vdot(added, added)))
        unexplained = float(np.linalg.norm(moved - share * added))
        # The share's standard error, from the scatter about it, must be within a tenth.
        measured = share * np.linalg.norm(added) > 10 * unexplained / moved.size**0.5
        tokens = int(attention.known[sample.first].sum())
        slots = round(1 / share) if measured else 0
        if unexplained > LEFT_OVER**2 * np.linalg.norm(means[rows]) or not (
            slots > tokens or (grouped and not slots)
        ):
            return
        values = sample.rows.expected.copy()
        level = means[rows].mean(0) + share * added
        values[rows] = np.broadcast_to(level[:, :, None], heads[rows].shape).reshape(len(rows), -1)
        if self._fill(values, np.setdiff1d(sample.failing, rows)) is None:
            return
        sight = Sight(np.zeros_like(attention.known[0]), max(slots - tokens, 0))
        due = int(attention.mask[sample.first, : self.prompt_length].sum())
        claim = (
            f"{sample.who} attends to padding and sees 0 of the {self.prompt_length:,} prompt tokens; "
            f"{sample.other} sees {'all' if due == self.prompt_length else f'{due:,}'}. "
            f"{sample.who}'s output does not depend on the query, as when every key is masked"
        )
        if slots:
            about = "" if unexplained < 1e-3 * np.linalg.norm(moved) else "about "
            claim += f": it is the plain mean of {about}{number(slots)} slots"
        yield Hypothesis("mask", claim, _SLOTS, values, 3, attended=self._attended(sample.first, sight))

    def _fill(self, values: np.ndarray, rows: np.ndarray) -> list[Sight] | None:
        """Fit each row's mask, and put its output in `values`. None as soon as one row has no fit."""
        sights = []
        for row in rows:
            solver = self._row(row)
            sights.append(solver.fit())
            values[row] = solver.output(sights[-1])
            if self.sample.gaps(values)[row] > self.sample.rows.allowances[row]:
                return None
        return sights

    def _window_and_start(self) -> tuple[int, int]:
        """The best window for the worst and the last row together, and the best first position."""
        sample = self.sample
        rows = {int(np.argmax(np.where(sample.rows.failing, sample.rows.errors, 0))), int(sample.failing[-1])}
        misfits = [self._row(row).misfit_by_window() for row in rows]
        shortest, longest = min(map(len, misfits)), max(map(len, misfits))
        by_window = sum(np.pad(misfit, (0, longest - len(misfit)), "edge") for misfit in misfits)
        by_start = sum(misfit[::-1][:shortest] for misfit in misfits)
        return int(np.argmin(by_window)) + 1, int(np.argmin(by_start))

    def _rule(self, claim: str, advice: str, mask: np.ndarray, freedom: int = 0) -> Hypothesis:
        sample, mask = self.sample, mask & self.attention.known
        values, sighted = self.attention.output(mask=mask), mask.any(1)
        shown = sample.failing[sighted[sample.failing]]
        if 2 * len(shown) > len(sample.failing):  # what a row that sees nothing gives is up to the kernel
            values[~sighted] = sample.rows.actual[~sighted]
        row = int(shown[0]) if len(shown) else sample.first
        claim = f"{claim}: {self._count(row, mask[row])}"
        return Hypothesis(
            "mask", claim, advice, values, freedom, attended=self._attended(row, Sight(mask[row]))
        )

    def _count(self, row: int, seen: np.ndarray) -> str:
        position, due = self.attention.positions[row], self.attention.mask[row]
        length = self.prompt_length
        ours, theirs = int(seen[:length].sum()), int(due[:length].sum())
        if position >= length and ours < theirs:
            counts = f"{ours:,} of the {length:,} prompt tokens; {self.sample.other} sees "
            return f"at position {position:,} it sees {counts}{'all' if theirs == length else f'{theirs:,}'}"
        tokens = f"{seen.sum():,} token{'s' * int(seen.sum() != 1)}"
        return f"at position {position:,} it sees {tokens}; {self.sample.other} sees {due.sum():,}"

    def _attended(self, row: int, sight: Sight) -> Attended:
        return Attended(
            position=int(self.attention.positions[row]),
            expected=runs(np.flatnonzero(self.attention.mask[row])),
            actual=runs(np.flatnonzero(sight.seen)),
            padding=sight.blanks,
        )

    def _row(self, row: int) -> Row:
        return Row(self.attention, row, self.sample.rows.actual[row])
