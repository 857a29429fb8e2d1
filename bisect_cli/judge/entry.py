"""The operator at which a wrong value enters, from the logs of the wrong side and of a witness.

A result is *explained* if the witness made the same values. The walk goes back from the module's wrong output
through results that are not, to those that are much further off than all that they were made from.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from bisect_hooks.core.formats import FLOATS, coarsest, roundoff
from bisect_hooks.core.operators import PRODUCTS, Frame, Log, Result

FLOOR = 2e-5  # what float32 may lose within one layer
ROUNDINGS = 3  # in u: the same for half precision
JUMP = 3  # times the error of its inputs, for an operator to have added one of its own
MOST_LINES = 4
_MASKINGS = ("add", "masked_fill", "where")
_AMPLIFIERS = ("_softmax", "_safe_softmax", "_log_softmax", "exp", "cos", "sin", "polar")


def entry_lines(wrong: Log, witness: Log, formats: Iterable[str], rounding: bool) -> list[Frame]:
    """The likeliest first; none if the logs do not show it. `rounding` says that the fault is a loss of precision."""
    walk = _Walk(wrong, witness, max(FLOOR, ROUNDINGS * roundoff(coarsest(formats))))
    entries = walk.entries()
    if entries:
        before = walk.product_before if rounding else walk.idle_mask_before
        entries = [*before(entries[0]), *entries]
    frames = [frame for place in entries for frame in walk.results[place].frames]
    return list(dict.fromkeys(frames))[:MOST_LINES]


class _Matcher:
    """How far each result of one log is from its nearest in another."""

    def __init__(self, own: Log, other: Log, tolerance: float) -> None:
        self._own, self._other, self._tolerance = own, other, tolerance
        self.by_size: dict[tuple[int, bool], list[int]] = defaultdict(list)
        self._by_code: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for place, result in enumerate(other.contents.results):
            self.by_size[_size(result)].append(place)
            self._by_code[_code(result)].append(place)

    def distance(self, place: int, others: Iterable[int], in_order: bool) -> float:
        result, theirs = self._own.contents.results[place], self._other.contents.results
        alike = [n for n in others if _size(theirs[n]) == _size(result) and theirs[n].lost == result.lost]
        kind = 0 if in_order else 1
        apart = np.linalg.norm(self._other.sketches[alike, kind] - self._own.sketches[place, kind], axis=-1)
        norms = np.array([max(theirs[n].norm, result.norm, 1e-30) for n in alike])
        return float(np.min(apart / norms, initial=np.inf))

    def error(self, place: int, may_sort: bool = True) -> float:
        """Sorting would explain a wrong order too, so it is only for values that the other has in no such shape."""
        result, theirs = self._own.contents.results[place], self._other.contents.results
        if result.frames and (same_code := self._by_code.get(_code(result))):
            return self.distance(place, same_code, in_order=True)
        same_size = self.by_size.get(_size(result), [])
        in_order = self.distance(place, same_size, in_order=True)
        same_shape = [n for n in same_size if theirs[n].shape == result.shape]
        if not may_sort or self.distance(place, same_shape, in_order=False) <= self._tolerance:
            return in_order
        by_size = self.distance(place, same_size, in_order=False)
        return by_size if by_size <= self._tolerance else in_order


class _Walk:
    def __init__(self, wrong: Log, witness: Log, tolerance: float) -> None:
        self._wrong, self._witness, self._tolerance = wrong.contents, witness.contents, tolerance
        self.results = wrong.contents.results
        self._forth = _Matcher(wrong, witness, tolerance)
        self._their_error = functools.cache(_Matcher(witness, wrong, tolerance).error)
        self._errors: list[float] = []
        self._unchecked: set[int] = set()
        for place, result in enumerate(self.results):
            # A wrong order is not put right by moving it about.
            only_moved = len(result.inputs) == 1 and self._inherited(place) > tolerance
            error = self._forth.error(place, may_sort=not only_moved)
            if error > tolerance and not self._is_contradicted(result):
                # The witness takes another way here, so this is as right as what it was made from.
                self._unchecked.add(place)
                error = self._inherited(place)
            self._errors.append(error)

    def entries(self) -> list[int]:
        output = self._wrong_output()
        given = [place for place in self._wrong.given if output is not None and place < output]
        if output is None or any(self._errors[place] > JUMP * self._tolerance for place in given[-1:]):
            return []  # the witness makes the same, or was not given the same
        users, found = {output: output}, []  # by each wrong result, the first that was made from it
        for place in range(output, -1, -1):
            if place not in users or place in given:
                continue
            wrong = [
                n for n in self.results[place].inputs if self._errors[n] > self._tolerance and n not in given
            ]
            users |= dict.fromkeys(wrong, place)
            if place not in self._unchecked and self._errors[place] > JUMP * self._inherited(place):
                found.append((bool(wrong), place))
        harmless = self._lead_to_right_results()
        ranks = {
            place: (is_later, place in harmless, not self._is_patch(place), place)
            for is_later, place in found
        }
        best = min(ranks.values(), default=None)
        likely = sorted(
            (place for place in ranks if best and ranks[place][:2] == best[:2]), key=ranks.__getitem__
        )
        spoiled = self._made_from(likely[:1])  # these seem to be entries only by chance
        likely = [place for place in likely if place not in spoiled]
        # What was made out of sight enters where it is first used.
        entries = [place if self.results[place].frames else users[place] for place in likely]
        before = [n for place in entries[:1] for n in self._unchecked_before(place)]
        patched = sorted(n for n in before if self._is_patch(n))
        if patched and not self._is_patch(
            entries[0]
        ):  # the library's code was given something of the patch's
            return [patched[0], *entries]
        return entries + before[:1]

    def product_before(self, place: int) -> list[int]:
        """exp and cos turn the honest rounding of a large number into a large error. A product made that number."""
        if self.results[place].operator not in _AMPLIFIERS:
            return []
        while inputs := [n for n in self.results[place].inputs if self.results[n].format in FLOATS]:
            place = max(inputs, key=lambda n: self.results[n].peak)
            if self.results[place].operator in PRODUCTS:
                return [place] if self.results[place].format != "float32" else []
        return []

    def idle_mask_before(self, place: int) -> list[int]:
        """A softmax has nothing to get wrong. If its mask changed no score, the witness's did."""
        if "softmax" not in self.results[place].operator:
            return []
        adds = [n for n in self.results[place].inputs if self.results[n].operator in _MASKINGS]
        return [
            n
            for n in adds
            if any(self.results[m].norm == self.results[n].norm for m in self.results[n].inputs)
        ]

    def _wrong_output(self) -> int | None:
        """An output that is right somewhere else in the witness is wrong all the same: a step was left out."""
        for place in self._wrong.outputs:
            result, theirs = self.results[place], self._witness.results
            due = [n for n in self._witness.outputs if _size(theirs[n]) == _size(result)]
            if not any(theirs[n].step == result.step for n in due):
                return None
            if (error := self._forth.distance(place, due, in_order=True)) > self._tolerance:
                self._errors[place] = error
                self._unchecked.discard(place)
                return place
        return None

    def _inherited(self, place: int) -> float:
        return max((self._errors[n] for n in self.results[place].inputs), default=0.0)

    def _is_contradicted(self, result: Result) -> bool:
        """The witness has a result of this size that the wrong side lacks. Of single numbers, there are always some."""
        theirs = self._forth.by_size.get(_size(result), []) if result.shape else []
        return any(self._their_error(n) > self._tolerance for n in theirs)

    def _made_from(self, places: Iterable[int]) -> set[int]:
        sources, found = set(places), set[int]()
        for place, result in enumerate(self.results):
            if any(n in sources or n in found for n in result.inputs):
                found.add(place)
        return found

    def _lead_to_right_results(self) -> set[int]:
        """Two releases may take different ways to the same values."""
        found: set[int] = set()
        for place in reversed(range(len(self.results))):
            result = self.results[place]
            is_right = place not in self._unchecked and self._errors[place] <= self._tolerance and result.norm
            if is_right or place in found:
                size = math.prod(result.shape)
                is_part = result.operator in ("slice", "select", "index")
                found.update(
                    n for n in result.inputs if not is_part or math.prod(self.results[n].shape) == size
                )
        return found

    def _unchecked_before(self, place: int) -> list[int]:
        """The steps that lead up to an entry, of which the witness could say nothing. The latest comes first."""
        found = {place}
        for later in range(place, -1, -1):
            if later in found:
                found.update(self._unchecked.intersection(self.results[later].inputs))
        return sorted(found - {place}, reverse=True)

    def _is_patch(self, place: int) -> bool:
        return any(not frame.file.startswith(self._wrong.package) for frame in self.results[place].frames[:1])


def _size(result: Result) -> tuple[int, bool]:
    return math.prod(result.shape), result.format in ("mask", "int")


def _code(result: Result) -> tuple[object, ...]:
    return result.operator, result.shape, result.step, *(frame.code for frame in result.frames[:1])
