"""How a side rotates its queries and keys. A pair of channels is a complex number, and RoPE multiplies it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bisect_cli.judge.allowance import operands
from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample, minimize, number, times
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.formats import round_to
from bisect_hooks.core.spec import Rope
from bisect_hooks.decoder.rope import angles, frequencies

_FREQUENCIES = (
    "Compare the sides' RoPE base and scaling, and look for frequencies kept from an earlier request."
)
_PAIRING = "Check which channels RoPE pairs, and whether the q and k weights were permuted to match."
_POSITIONS = "Check the position ids that reach RoPE, with padding and with a cache."
_FURTHEST_SHIFT = 8192  # padding can move a position by a whole cache


@dataclass(frozen=True)
class Pairs:
    """Which channels of a head turn together."""

    head_dim: int
    dims: int
    interleaved: bool

    def turned(self, x: np.ndarray, turn: np.ndarray) -> np.ndarray:
        """`x` [row, channel] times `turn` [row, pair]."""
        heads, pairs = x.reshape(len(x), -1, self.head_dim).copy(), self._complex(x) * turn[:, None]
        first, second = self._slices()
        heads[..., first], heads[..., second] = pairs.real, pairs.imag
        return heads.reshape(x.shape)

    def measure(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """[row, pair]: its angle is the turn, and its size says how well that is known."""
        return (self._complex(after) * self._complex(before).conj()).sum(1)

    def gain(self, before: np.ndarray, after: np.ndarray) -> float:
        return float(np.linalg.norm(self._complex(after)) / np.linalg.norm(self._complex(before)))

    def _complex(self, x: np.ndarray) -> np.ndarray:
        heads, (first, second) = x.reshape(len(x), -1, self.head_dim).astype(np.float64), self._slices()
        return heads[..., first] + 1j * heads[..., second]

    def _slices(self) -> tuple[slice, slice]:
        if self.interleaved:
            return slice(0, self.dims, 2), slice(1, self.dims, 2)
        return slice(0, self.dims // 2), slice(self.dims // 2, self.dims)


def fit_frequencies(turns: np.ndarray, positions: np.ndarray, guess: np.ndarray | None = None) -> np.ndarray:
    """[pair]. An angle is known only up to whole turns, so each row is unwrapped by the fit to those before it."""
    order = np.argsort(positions, kind="stable")
    turns, positions = turns[order], positions[order].astype(np.float64)
    neighbours = np.flatnonzero(np.diff(positions) == 1)
    found = np.zeros(turns.shape[1]) if guess is None else guess
    if len(neighbours):
        found = np.angle((turns[neighbours + 1] * turns[neighbours].conj()).sum(0))
    above, below = np.zeros((2, turns.shape[1]))
    for turn, position in zip(turns, positions):
        angle = position * found + np.angle(turn * np.exp(-1j * position * found))
        above, below = above + np.abs(turn) * position * angle, below + np.abs(turn) * position**2
        found = np.where(below > 0, above / below, found)
    return found


def rotations(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    rows, spec, names = sample.rows, context.spec, operands(sample.rows.tensor, context.tensors)
    if rows.tensor not in ("q_rope", "k_rope") or not spec or not names or rows.layer is None:
        return
    x = sample.take(context.tensors, names[0])
    if x.shape != rows.actual.shape or x.shape[1] % spec.head_dim or not np.isfinite(rows.actual).all():
        return
    yield Hypothesis("rope", f"{sample.who} does not apply RoPE", "Check which layers apply RoPE.", x)
    rope = spec.layers[rows.layer].rope if rows.layer < len(spec.layers) else None
    if rotation := _declared(sample, x, spec.head_dim, rope, context.prompt_length) or _measured(
        sample, x, spec.head_dim
    ):
        yield from rotation.rounded()
        yield from rotation.paired_otherwise()
        yield from rotation.at_other_frequencies()
        yield from rotation.at_other_positions()


@dataclass(frozen=True)
class _Rotation:
    """The referee's RoPE."""

    sample: Sample
    x: np.ndarray
    pairs: Pairs
    speeds: np.ndarray  # [row, pair]: frequencies, which may change with the length of the sequence
    gain: float
    rope: Rope | None = None
    length: int = 0  # of the sequence, at the first failing row

    @property
    def positions(self) -> np.ndarray:
        return self.sample.rows.positions[:, None]

    def output(self, angle: np.ndarray, gain: float | None = None, pairs: Pairs | None = None) -> np.ndarray:
        return (pairs or self.pairs).turned(
            self.x, (gain or self.gain) * np.exp(1j * angle.astype(np.float64))
        )

    def rounded(self) -> Iterator[Hypothesis]:
        positions, speeds = self.positions.astype(np.float32), self.speeds.astype(np.float32)
        for format in ("bfloat16", "float16"):
            near, slow = round_to(positions, format), round_to(speeds, format)
            for what, angle in (
                ("positions", near * speeds),
                ("frequencies", positions * slow),
                ("angles", round_to(positions * speeds, format)),
                ("frequencies and angles", round_to(positions * slow, format)),
                ("positions and frequencies", near * slow),
                ("positions, frequencies and angles", round_to(near * slow, format)),
            ):
                off = np.abs(angle - positions * speeds).max(1)
                claim = (
                    f"{self.sample.who} rounds RoPE's {what} to {format}, which turns position "
                    f"{self.positions[np.argmax(off), 0]:,} wrongly by up to {off.max():.2g} radians"
                )
                advice = "Compute RoPE's angles in float32, outside any autocast."
                yield Hypothesis("precision", claim, advice, self.output(angle), rounds=True)

    def paired_otherwise(self) -> Iterator[Hypothesis]:
        who, pairs, angle = self.sample.who, self.pairs, self.positions * self.speeds
        styles = ["a channel from each half of a head", "neighbouring channels"]
        claim = f"{who}'s RoPE pairs {styles[not pairs.interleaved]}, where the model pairs {styles[pairs.interleaved]}"
        other = replace(pairs, interleaved=not pairs.interleaved)
        yield Hypothesis("rope", claim, _PAIRING, self.output(angle, pairs=other))
        yield Hypothesis("rope", f"{who}'s RoPE turns the wrong way", _PAIRING, self.output(-angle))
        for dims in (pairs.head_dim, pairs.head_dim // 2, pairs.head_dim // 4):
            if (
                self.rope
                and self.rope.kind != "longrope"
                and dims != pairs.dims
                and dims > 2
                and dims % 2 == 0
            ):
                angle = self.positions * frequencies(replace(self.rope, dims=dims), self.length)
                claim = f"{who} rotates {dims} channels of each head, not {pairs.dims}"
                yield Hypothesis("rope", claim, _PAIRING, self.output(angle, pairs=replace(pairs, dims=dims)))

    def at_other_frequencies(self) -> Iterator[Hypothesis]:
        sample, rope, who = self.sample, self.rope, self.sample.who
        before, after, due = (
            self.x[sample.failing],
            sample.rows.actual[sample.failing],
            self.speeds[sample.first],
        )
        gain = self.pairs.gain(before, after)
        found = fit_frequencies(self.pairs.measure(before, after), sample.rows.positions[sample.failing], due)
        factor = f"an attention factor of {times(gain)}, not {times(self.gain)}"
        values = self.output(self.positions * self.speeds, gain)
        yield Hypothesis("rope", f"{who}'s RoPE has {factor}", _FREQUENCIES, values, 1)

        stretch = float(due @ due / (due @ found))
        changes = [(f"divides RoPE's positions by {times(stretch)}", due / stretch, 1)]
        if rope:
            if rope.kind != "default":
                plain = frequencies(replace(rope, kind="default"), self.length)
                changes.append((f"leaves out RoPE's {rope.kind} scaling", plain, 0))

            def based(base: float) -> np.ndarray:
                return frequencies(replace(rope, base=base), self.length)

            base = minimize(lambda base: float(np.linalg.norm(based(base) - found)), 10, 1e10)
            changes.append((f"uses a RoPE base of {number(base)}, not {number(rope.base)}", based(base), 1))
        changes.append((f"rotates with other frequencies ({compared_speeds(found, due)})", found, 3))
        for change, speeds, freedom in changes:
            angle = self.positions * speeds
            yield Hypothesis("rope", f"{who} {change}", _FREQUENCIES, self.output(angle), freedom)
            claim = f"{who} {change}, and has {factor}"
            yield Hypothesis("rope", claim, _FREQUENCIES, self.output(angle, gain), freedom + 1)

    def at_other_positions(self) -> Iterator[Hypothesis]:
        sample, positions = self.sample, self.sample.rows.positions
        turns = self.pairs.measure(self.x, sample.rows.actual) * np.exp(-1j * self.positions * self.speeds)
        shifts = np.arange(-positions.max() - 2, _FURTHEST_SHIFT + 1)
        angle = np.outer(self.speeds[sample.first], shifts).astype(np.float32)
        matches = turns.real[sample.failing] @ np.cos(angle) + turns.imag[sample.failing] @ np.sin(angle)
        shift = int(shifts[np.argmax(matches.sum(0))])
        claim = f"{sample.who}'s RoPE positions are off by {shift:+,}"
        yield Hypothesis("rope", claim, _POSITIONS, self.output((self.positions + shift) * self.speeds), 1)
        used = positions.copy()
        used[sample.failing] += shifts[np.argmax(matches, axis=1)]
        some = ", and ".join(f"position {positions[row]:,} as {used[row]:,}" for row in sample.failing[:2])
        yield Hypothesis(
            "rope", f"{sample.who} rotates {some}", _POSITIONS, self.output(used[:, None] * self.speeds), 2
        )


def compared_speeds(found: np.ndarray, due: np.ndarray) -> str:
    pair = int(np.argmax(np.abs(found - due)))
    return f"pair {pair} turns {found[pair]:.4g} radians a position, not {due[pair]:.4g}"


def _declared(
    sample: Sample, x: np.ndarray, head_dim: int, rope: Rope | None, prompt: int
) -> _Rotation | None:
    if rope is None:
        return None
    lengths, pairs = prompt + sample.rows.steps, Pairs(head_dim, rope.dims, rope.interleaved)
    speeds = angles(rope, np.ones_like(lengths), lengths)
    found = _Rotation(sample, x, pairs, speeds, rope.attention_factor, rope, int(lengths[sample.first]))
    return found if sample.is_referee(found.output(found.positions * speeds)) else None


def _measured(sample: Sample, x: np.ndarray, head_dim: int) -> _Rotation | None:
    """From the referee's own output, where no Spec describes it."""
    expected = sample.rows.expected
    for dims in (head_dim, head_dim // 2, head_dim // 4):
        for interleaved in (False, True) if dims % 2 == 0 and dims else ():
            pairs = Pairs(head_dim, dims, interleaved)
            speeds = fit_frequencies(pairs.measure(x, expected), sample.rows.positions)
            found = _Rotation(sample, x, pairs, np.tile(speeds, (len(x), 1)), pairs.gain(x, expected))
            if sample.is_referee(found.output(found.positions * speeds)):
                return found
    return None
