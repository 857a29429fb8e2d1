"""Tells a convention from a fault.

A healthy port may draw a module's border elsewhere, or order its channels in another way. Its tensor is then far
from the reference's, and going on from it spoils what follows. A wrong tensor is the opposite: only going on from
it mends what follows.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bisect_hooks.core.distance import distance, median
from bisect_hooks.core.names import STATES
from bisect_hooks.engines.reference.call import Call, Run
from bisect_hooks.engines.reference.points import Key, Point

GROSS = 0.05  # in the median row
NEARER = 0.9  # of the error before
BEARING = 0.3  # of a tensor's error: if going on from it moves a later one this far, it bears on that one
_LONGEST = 4  # points
_NEVER = ("embed", "out", "logits")


def without_conventions(call: Call, run: Run, foreign: bool, faulty: Collection[str]) -> Run:
    """`run`, or the call made again without the tensors that are conventions.

    `foreign` says that the side is another library or release. There, a tensor that differs and has no bearing on
    anything is a convention too. `faulty` are the tensors that an earlier call has shown to be none.
    """
    run = _where_the_rest_passes(call, run, foreign, faulty)
    return _beside_a_fault(call, run, faulty) if foreign else run


def _where_the_rest_passes(call: Call, run: Run, foreign: bool, faulty: Collection[str]) -> Run:
    failing = run.failing()
    suspects = [
        key[1] for key in failing if key[1] not in faulty and _may_be_convention(run.points[key], foreign)
    ]
    if not suspects or (len(failing) == 1 and not foreign):
        return run

    def without(tensors: set[str]) -> Run:
        trial = call.run({*run.left_out, *tensors})
        call.measure(trial)
        return trial

    with call.aside():
        if not foreign and without({tensor for _, tensor in run.points} - set(_NEVER)).failing():
            return run  # the layer is wrong however its inside is read
        rest = without(set(suspects))
        # A convention may last through several points, such as a factor from a projection to the attention kernel.
        for _ in range(_LONGEST):
            further = [key[1] for key in rest.failing() if _may_be_convention(rest.points[key], foreign)]
            if not further:
                break
            suspects += further
            rest = without(set(suspects))
        conventions = set(suspects)
        for key in [key for key in run.points if key[1] in suspects]:
            with_it = without(conventions - {key[1]})
            spoils_others = bool(set(with_it.failing()) - {key} - set(rest.failing()))
            if not spoils_others and not (foreign and _has_no_bearing(key, with_it, rest)):
                conventions.remove(key[1])
                rest = with_it
    if not conventions:
        return run
    run = call.run({*run.left_out, *conventions})
    call.measure(run)
    return run


def _has_no_bearing(key: Key, with_it: Run, rest: Run) -> bool:
    """That the rest passes either way is not enough: a coarse format lets it pass with a fault's effect in it."""
    if with_it.failing() != [key] or rest.failing():
        return False
    moves = [
        median(point.errors_of(with_it.points[other].expected))
        for other, point in rest.points.items()
        if other in with_it.points and with_it.points[other].expected.shape == point.expected.shape
    ]
    return max(moves, default=0.0) < BEARING * max(median(with_it.points[key].errors), GROSS)


def _beside_a_fault(call: Call, run: Run, faulty: Collection[str]) -> Run:
    """A convention just before a fault spoils nothing new. But the faulty point comes nearer without it."""
    failing = run.failing()
    for place, end in enumerate(failing):
        suspects = [
            key[1]
            for key in failing[:place]
            if key[1] not in faulty and _may_be_convention(run.points[key], foreign=True)
        ]
        for count in range(1, min(len(suspects), _LONGEST) + 1):
            with call.aside():
                conventions = _span(call, run, set(suspects[-count:]), end)
            if conventions:
                run = call.run({*run.left_out, *conventions})
                call.measure(run)
                return _beside_a_fault(call, run, faulty)
    return run


def _span(call: Call, run: Run, tensors: set[str], end: Key) -> set[str]:
    """`tensors` and what merely carries them on, if going on from none of those brings `end` nearer."""
    for _ in range(_LONGEST):
        trial = call.run({*run.left_out, *tensors}, until=end)
        carried = {
            key[1]
            for key, point in trial.points.items()
            if key != end
            and key not in run.failing()
            and _may_be_convention(point, foreign=True)
            and point.failing.any()
        }
        if not carried:
            before, after = (np.linalg.norm(each.points[end].errors) for each in (run, trial))
            return tensors if after < NEARER * before else set()
        tensors = tensors | carried
    return set()


def _may_be_convention(point: Point, foreign: bool) -> bool:
    if point.key[1] in _NEVER or np.isinf(point.errors).any():
        return False
    if point.key[1] in STATES:  # what a state spoils comes only in the next pass, so its values have to tell
        in_order = distance(np.sort(point.expected), np.sort(point.given.values), point.scale)
        return foreign and bool((in_order <= point.allowances).all())
    return median(point.errors) > GROSS or point.whole_numbers
