"""What each side prints when it is left to itself."""

from __future__ import annotations

from bisect_cli.recording.passes import Passes, Traces, unforced
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import UNWATCHED


def own_outputs(passes: Passes, traces: Traces, needed: bool, watched: bool = True) -> Traces:
    """Traces in which each side chose its own tokens, B unwatched if it had to run again.

    A forced side that chose the leader's token at every step would have said the same alone, so an agreeing run
    costs no more passes. With `needed`, B runs unwatched anyway, to show that the fault is not the hooks' doing.
    """
    found = {"a": traces.a, "b": traces.b}
    for side in ("a", "b"):
        source, trace = passes.source(side), found[side]
        if not source.live or (side == "a" and (passes.alone or source.side.is_reference)):
            continue
        asked = unforced(passes.work, passes.own_ids(side))
        same = all(
            trace.request(r.index).prompts == r.prompts
            and all(trace.fed(r.index, n) == trace.output(r.index, n).tokens for n in range(len(r.sequences)))
            for r in asked
        )
        suspect = side == "b" and (needed or source.description.disturbed)
        if not same or (watched and (suspect or trace.manifest.description.compiled)):
            passes.progress(f"Running {side.upper()} on its own", None)
            found[side] = source.record(Job(asked, UNWATCHED))
    return Traces(found["a"], found["b"])
