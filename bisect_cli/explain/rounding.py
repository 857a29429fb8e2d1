"""Where rounding costs most: each part of the narrower side runs in float32 in turn, and the KL is taken again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bisect_cli.errors import NoVerdict
from bisect_cli.explain.confirm import kl_between
from bisect_cli.explain.line import runs_torch
from bisect_cli.judge.answers import Answer
from bisect_cli.judge.results import Letter, Widening
from bisect_cli.recording.passes import Passes, Traces
from bisect_hooks.core.formats import coarsest, roundoff
from bisect_hooks.core.names import label
from bisect_hooks.core.operators import Probe
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import UNWATCHED, Description

WORTH_NAMING = 0.8  # of the KL may remain. A part that saves less is one of many, or chance.
NEARLY_ALL = 0.8  # of what a part saves in all layers, for some of those layers to be named alone


def costliest(passes: Passes, traces: Traces, answers: Mapping[int, Answer]) -> Widening | None:
    """Tested on the request whose KL is largest. None unless the narrower side runs on torch."""
    a, b = (
        roundoff(coarsest([each.dtype, each.matmul])) for each in (passes.a.description, passes.b.description)
    )
    side: Letter = "a" if a > b else "b"
    source = passes.source(side)
    if not runs_torch(source) or passes.alone or max(a, b) <= roundoff("float32"):
        return None
    lines = [line for line in passes.work.lines if line.number in answers]
    line = max(lines, key=lambda line: np.mean([*answers[line.number].kl.values()] or [0]))
    asked = passes.work.around([line]).following(traces.of(side))
    before = kl_between(traces.a, traces.b, line)

    def remaining(patterns: Sequence[str]) -> float:
        passes.progress(f"Trying {patterns[0]} in float32", None)
        try:
            trace = source.record(Job(asked, UNWATCHED, probe=Probe(keep_float32=tuple(patterns))))
        except NoVerdict:
            return np.inf  # such as a cache that takes only its own format
        return kl_between(*((trace, traces.b) if side == "a" else (traces.a, trace)), line)

    parts = _parts(traces.of(side).manifest.description)
    tried = {pattern: remaining([pattern]) for pattern in parts}
    best = min(tried, key=tried.__getitem__, default=None)
    if best is None or not tried[best] < WORTH_NAMING * before:
        return None
    enough = before - NEARLY_ALL * (before - tried[best]) if before < np.inf else tried[best]
    module, kl = _single_layer(parts[best], remaining, enough) or (best, tried[best])
    return Widening(side=side, module=module, request=line.number, kl_before=before, kl=kl)


def _parts(description: Description) -> dict[str, list[str]]:
    """By pattern, the paths of a module outside the layers, or of the same child of every layer."""
    count = len(description.spec.layers) if description.spec else 0
    roots = [origin.module for n in range(count) if (origin := description.origins.get(label(n, "out")))]
    paths = dict.fromkeys(origin.module for origin in description.origins.values() if origin.module)
    parts: dict[str, list[str]] = {}
    for path in paths:
        root = next((root for root in roots if path.startswith(f"{root}.")), None)
        if root:
            child = path[len(root) + 1 :].partition(".")[0]
            members = parts.setdefault(f"{root.rpartition('.')[0]}.*.{child}", [])
            if f"{root}.{child}" not in members:
                members.append(f"{root}.{child}")
        elif not any(f"{root}.".startswith(f"{path}.") for root in roots):
            parts[path] = [path]
    return parts


def _single_layer(
    paths: Sequence[str], remaining: Callable[[Sequence[str]], float], enough: float
) -> tuple[str, float] | None:
    """The one of `paths` that leaves at most `enough`, found by halving; and the KL that it leaves."""
    kl = None
    while len(paths) > 1:
        for half in (paths[len(paths) // 2 :], paths[: len(paths) // 2]):
            if (kl := remaining(half)) <= enough:
                paths = half
                break
        else:
            return None
    return None if kl is None else (paths[0], kl)
