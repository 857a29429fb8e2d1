"""What a side's processor makes of a prompt: asked of a live side, or read from a trace."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bisect_cli.case.types import Prompt
from bisect_cli.errors import CaseError
from bisect_cli.judge.recorded import Line
from bisect_cli.recording.requests import composite_for
from bisect_cli.recording.sources import Source
from bisect_hooks.core.processed import Processed, digests_of
from bisect_hooks.core.towers import INPUTS, SHAPE, input_from_rows, tower_site
from bisect_hooks.core.trace import Trace


def processed(
    source: Source, line: Line, prompt: Prompt, whole: bool = False, changes: Mapping[str, Any] | None = None
) -> Processed | None:
    """None for a side that does not show it. Without `whole`, the arrays may be left out for their digests."""
    if source.recording:
        return _recorded(source.recording, line, whole)
    return source.runner.process(composite_for(prompt), changes or {}, whole)


def _recorded(trace: Trace, line: Line, whole: bool) -> Processed | None:
    arrays = {}
    for point in trace.points(line.request, line.sequence):
        if point.startswith(INPUTS) and not point.endswith(SHAPE):
            rows, shape = (
                trace.read(tower_site(line.request, line.sequence, name)) for name in (point, point + SHAPE)
            )
            try:
                if rows and shape:
                    arrays[point.removeprefix(INPUTS)] = input_from_rows(rows.values, shape.values)
            except (ValueError, IndexError, OverflowError):
                raise CaseError(
                    f"The trace {trace.path} is damaged: its {point[:80]} has another shape than it says. "
                    "Record it again."
                ) from None
    request = trace.request(line.request)
    ran = request.prompts[line.sequence]
    if not arrays:
        return None
    ids = dict(enumerate(request.own)).get(line.sequence) or ran
    by_token = (
        key for key, array in arrays.items() if array.dtype.kind != "f" and array.shape[:2] == (1, len(ran))
    )
    return Processed(ids, arrays if whole else {}, digests_of(arrays), tuple(by_token))
