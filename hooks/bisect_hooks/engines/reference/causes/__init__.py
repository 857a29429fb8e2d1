"""Why a point is wrong: the blamed module is run again with one thing changed, until that gives the side's values."""

from __future__ import annotations

import itertools
from contextlib import suppress

from bisect_hooks.core.measured import Reproduction
from bisect_hooks.engines.reference.causes import attributes, overflow, routing, state, steps
from bisect_hooks.engines.reference.causes.culprit import NONSENSE, Culprit


def explain(culprit: Culprit) -> list[Reproduction]:
    """The first kind of change that reproduces the side. Those that assume the least come first."""
    if not culprit.is_finite:
        return list(overflow.causes(culprit))
    # A cause that cannot be tested must not cost the finding.
    with culprit.call.aside(), suppress(*NONSENSE):
        if culprit.is_state:
            return list(itertools.islice(state.of_state(culprit), 1))
        if found := attributes.differing(culprit):
            return found
        with_state = () if culprit.watcher is None else (state.of_output,)
        for causes in (*with_state, routing.causes, steps.children, attributes.changed, steps.operators):
            if found := list(itertools.islice(causes(culprit), 1)):
                return found
    return []
