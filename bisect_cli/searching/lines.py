"""Binary search along one ordered thing, such as a number or a list of releases, around values that cannot run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from bisect_cli.searching.results import GOOD, SAME, SKIPPED, Result

MOST_SKIPS = 8  # in a row, after which what lies between the two ends is given up
SAMPLES = 9  # of a range whose ends look alike: the ends, and every eighth between them
DIGITS = 3  # a real number's boundary is found to a thousandth of its range, or better


@dataclass(frozen=True)
class Scale:
    """Values by whole-numbered places, from the end that should be good to the one that should be bad."""

    start: int
    end: int
    value: Callable[[int], Any]
    most_skips: int = MOST_SKIPS

    @property
    def step(self) -> int:
        return 1 if self.end > self.start else -1


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def numbers(start: float, end: float) -> Scale:
    if isinstance(start, int) and isinstance(end, int):
        return Scale(start, end, int)
    exponent = math.floor(math.log10(abs(end - start))) - DIGITS
    first, last = round(start / 10.0**exponent), round(end / 10.0**exponent)
    return Scale(first, last, lambda at: {first: start, last: end}.get(at, float(f"{at}e{exponent}")))


def listed(values: Sequence[Any]) -> Scale:
    """Each of them is worth a try, however many of its neighbours cannot run."""
    return Scale(0, len(values) - 1, values.__getitem__, len(values))


class Line:
    def __init__(self, scale: Scale, ask: Callable[[Any], Result]) -> None:
        self.scale, self._ask = scale, ask
        self.seen: dict[int, Result] = {}

    def at(self, place: int) -> Result:
        if place not in self.seen:
            self.seen[place] = self._ask(self.scale.value(place))
        return self.seen[place]

    def narrow(self, good: int, bad: int, near_first: bool = False) -> Edge:
        """`near_first` begins beside the good value: one that users know to work often sits right on a limit."""
        skips = 0
        place = good + (1 if bad > good else -1) if near_first else self.between(good, bad)
        while place is not None and place != bad and skips < self.scale.most_skips:
            result = self.at(place)
            skips = skips + 1 if result == SKIPPED else 0
            if result in GOOD:
                good = place
            elif result == SAME:
                bad = place
            place = self.between(good, bad)
        return Edge(self, good, bad)

    def sweep(self) -> Edge | None:
        """With nothing known of either end. None if no good value, or no bad one, turns up."""
        start, end = self.scale.start, self.scale.end
        place: int | None = end
        while place is not None and len(self.seen) < SAMPLES:
            self.at(place)
            ran = sorted((p for p in self.seen if self.seen[p] != SKIPPED), key=lambda p: abs(p - start))
            for pair in pairwise(ran):
                if (self.seen[pair[0]] == SAME) != (self.seen[pair[1]] == SAME):
                    good, bad = sorted(pair, key=lambda p: self.seen[p] == SAME)
                    return self.narrow(good, bad)
            place = self.between(start, end) if start in self.seen else start
        return None

    def approach(self) -> int | None:
        """A bad place short of an end that cannot run, looked for from the good end."""
        good, refused = self.scale.start, self.scale.end
        place = good + self.scale.step
        for _ in range(MOST_SKIPS):
            if place in (good, refused):
                break
            if self.at(place) == SAME:
                return place
            if self.at(place) in GOOD:
                good = place
            else:
                refused = place
            place = (good + refused) // 2
        return None

    def between(self, one: int, other: int) -> int | None:
        """A place in the widest gap that is untried. A gap beside a value that ran is likelier to run too."""
        low, high = sorted((one, other))
        marks = sorted({low, high, *(place for place in self.seen if low < place < high)})
        gaps = [(a, b) for a, b in pairwise(marks) if b - a > 1]
        if not gaps:
            return None

        def worth(gap: tuple[int, int]) -> int:
            return (gap[1] - gap[0]) * (1 if all(self.seen.get(end) == SKIPPED for end in gap) else 4)

        a, b = max(gaps, key=worth)
        return _roundest(a, b) if SKIPPED in self.seen.values() else (a + b) // 2


def _roundest(low: int, high: int) -> int:
    """Strictly between the two. An engine that refuses some sizes mostly wants multiples of a power of two."""
    shifts = range(max(abs(low), abs(high)).bit_length(), -1, -1)
    return next(place for shift in shifts if (place := (high - 1) >> shift << shift) > low)


@dataclass(frozen=True)
class Edge:
    """The last good place beside the first bad one. Whatever was tried between them could not run."""

    line: Line
    good_at: int
    bad_at: int

    @property
    def good(self) -> Any:
        return self.line.scale.value(self.good_at)

    @property
    def bad(self) -> Any:
        return self.line.scale.value(self.bad_at)

    @property
    def exact(self) -> bool:
        return abs(self.bad_at - self.good_at) == 1

    def doubts(self) -> Iterator[int]:
        """Untried places that would show up a second boundary, which a binary search never sees by itself."""
        scale = self.line.scale
        step = 1 if self.bad_at > self.good_at else -1
        good_end, bad_end = (scale.start, scale.end) if step == scale.step else (scale.end, scale.start)
        for near, far, away in ((self.bad_at, bad_end, step), (self.good_at, good_end, -step)):
            for place in (self.line.between(near, far), near + away):
                if place is not None and place not in self.line.seen and near != far:
                    yield place

    def strays(self) -> list[int]:
        """Places that are good on the bad side, or bad on the good side."""
        step = self.bad_at - self.good_at
        return [
            place
            for place, result in self.line.seen.items()
            if (result in GOOD and (place - self.bad_at) * step > 0)
            or (result == SAME and (place - self.good_at) * step < 0)
        ]
