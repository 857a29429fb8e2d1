"""What speculative decoding adds to a report: a cache that was not rolled back, or a rollback that never ran."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_cli.judge.recorded import Pair, Recorded
from bisect_cli.judge.results import Cause, Finding, Note
from bisect_hooks.core.names import CACHES, STATES
from bisect_hooks.core.types import Drafts


def with_leftovers(found: Finding, sides: Pair | None) -> Finding:
    """A wrong cache entry or state, where that layer's cache had the wrong length after the last rollback."""
    if sides is None or found.tensor not in (*CACHES, *STATES):
        return found
    drafts = _drafts_of(sides.of(found.side))
    # A state is read once it is rolled back. Keys are read as the next pass has used them.
    step = found.step if found.tensor in STATES else found.step - 1
    for left in drafts.leftovers if drafts else ():
        if (left.layer, left.step) == (found.layer, step):
            how = "was not rolled back" if left.held > left.due else "was rolled back too far"
            cause = Cause(
                kind="state" if found.tensor in STATES else "cache",
                evidence=f"The cache {how} after step {left.step}: it held {left.held:,} tokens, where "
                f"{left.due:,} had been accepted.",
                advice="Check how many tokens this layer's cache drops when a draft is rejected.",
            )
            return found.model_copy(update={"causes": [cause, *found.causes]})
    return found


def untried(pairs: Sequence[Pair]) -> Iterator[Note]:
    for name, sides in (("B", [pair.b for pair in pairs]), ("A", [pair.a for pair in pairs])):
        drafts = [found for side in sides if (found := _drafts_of(side))]
        accepted, rejected = sum(each.accepted for each in drafts), sum(each.rejected for each in drafts)
        if not drafts or (accepted and rejected):
            continue
        if rejected:
            message = f"{name} rejected all {rejected:,} drafted tokens, so no drafted row was compared."
        elif accepted:
            message = f"{name} accepted all {accepted:,} drafted tokens, so its cache was never rolled back."
        else:
            message = f"{name} drafted no token, so it decoded as usual."
        yield Note(kind="speculation", message=f"{message} Try more steps, or a prompt that repeats itself.")


def _drafts_of(side: Recorded) -> Drafts | None:
    return next((each for each in side.description.drafts if each.request == side.line.request), None)
