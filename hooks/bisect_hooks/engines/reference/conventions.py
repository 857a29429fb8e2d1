"""Tells a convention from a fault.

A healthy port may draw a module's border elsewhere, or order its channels in another way. Its tensor is then far
from the reference's, and going on from it spoils what follows. A wrong tensor is the opposite: only going on from
it mends what follows.
"""

from __future__ import annotations

import numpy as np

from bisect_hooks.core.distance import distance, median
from bisect_hooks.core.names import STATES
from bisect_hooks.engines.reference.call import Call, Run
from bisect_hooks.engines.reference.points import Point

GROSS = 0.05  # in the median row
_NEVER = ("embed", "out", "logits")


def without_conventions(call: Call, run: Run, foreign: bool) -> Run:
    """`run`, or the call made again without the tensors that are conventions.

    `foreign` says that the side is another library or release. There, a tensor that differs and has no bearing on
    anything is a convention too.
    """
    failing = run.failing()
    suspects = [key[1] for key in failing if _may_be_convention(run.points[key], foreign)]
    if not suspects or (len(failing) == 1 and not foreign):
        return run

    def failing_without(tensors: set[str]) -> set[str]:
        trial = call.run({*run.left_out, *tensors})
        call.measure(trial)
        return {tensor for _, tensor in trial.failing()}

    with call.aside():
        conventions = set(suspects)
        still = failing_without(conventions)
        for tensor in suspects:
            with_it = failing_without(conventions - {tensor})
            spoils_others = bool(with_it - {tensor} - still)
            has_no_bearing = foreign and with_it == {tensor} and not still
            if not spoils_others and not has_no_bearing:
                conventions.remove(tensor)
                still = with_it
    if not conventions:
        return run
    run = call.run({*run.left_out, *conventions})
    call.measure(run)
    return run


def _may_be_convention(point: Point, foreign: bool) -> bool:
    if point.key[1] in _NEVER or np.isinf(point.errors).any():
        return False
    if point.key[1] in STATES:  # what a state spoils comes only in the next pass, so its values have to tell
        in_order = distance(np.sort(point.expected), np.sort(point.given.values), point.scale)
        return foreign and bool((in_order <= point.allowances).all())
    return median(point.errors) > GROSS or point.whole_numbers
