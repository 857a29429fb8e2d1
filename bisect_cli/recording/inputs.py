"""What a side's processor makes of a prompt: asked of a live side, or read from a trace."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bisect_cli.case.types import Prompt
from bisect_cli.errors import refusal_as_case_error
from bisect_cli.judge.recorded import Line
from bisect_cli.recording.requests import composite_for
from bisect_cli.recording.sources import Source
from bisect_hooks.core.processed import Processed, digests_of, recorded_inputs
from bisect_hooks.core.trace import Trace


def processed(
    source: Source, line: Line, prompt: Prompt, whole: bool = False, changes: Mapping[str, Any] | None = None
) -> Processed | None:
    """None for a side that does not show it. Without `whole`, the arrays may be left out for their digests."""
    if source.recording:
        return _recorded(source.recording, line, whole)
    return source.runner.process(composite_for(prompt), changes or {}, whole)


def _recorded(trace: Trace, line: Line, whole: bool) -> Processed | None:
    with refusal_as_case_error():
        arrays = recorded_inputs(trace, line.request, line.sequence)
    request = trace.request(line.request)
    ran = request.prompts[line.sequence]
    if not arrays:
        return None
    ids = dict(enumerate(request.own)).get(line.sequence) or ran
    by_token = (
        key for key, array in arrays.items() if array.dtype.kind != "f" and array.shape[:2] == (1, len(ran))
    )
    return Processed(ids, arrays if whole else {}, digests_of(arrays), tuple(by_token))
