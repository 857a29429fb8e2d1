"""Entries of a `names` table that did nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator

from bisect_cli.case.values import suggestion
from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.results import Note
from bisect_hooks.core.audit import named
from bisect_hooks.core.names import rename


def unmatched_names(outcome: Outcome) -> Iterator[Note]:
    """An engine says where each tensor came from, so an entry that took effect is among its origins."""
    for source, trace in ((outcome.passes.a, outcome.traces.a), (outcome.passes.b, outcome.traces.b)):
        table = source.side.settings.get("names", {}) if source.live else {}
        origins = {origin.name for origin in trace.manifest.description.origins.values()}
        own = origins | {word for name in origins for word in name.split()}
        idle = [key for key, ours in table.items() if not any(rename({key: ours}, name) for name in own)]
        if idle:
            patterns = sorted({re.sub(r"\d+", "{layer}", name, count=1) for name in own})
            hint = suggestion(idle[0], patterns)
            message = (
                f"These entries of {source.side.name.upper()}'s names match nothing: {named(idle)}.{hint}"
            )
            yield Note(kind="names", message=message)
