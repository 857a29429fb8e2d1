"""What `record` was asked for, checked."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from bisect_cli.case.arguments import Arguments
from bisect_cli.case.build import build_alone
from bisect_cli.case.paths import absolute, existing
from bisect_cli.case.sides import holds_trace
from bisect_cli.case.types import Options, Prompt, Side
from bisect_cli.errors import CaseError, refusal_as_case_error
from bisect_hooks.capture.destination import check_free


@dataclass(frozen=True)
class Recording:
    side: Side
    prompts: tuple[Prompt, ...]
    options: Options
    out: Path
    follow: Path | None


def build_recording(
    arguments: Arguments,
    out: str | os.PathLike[str],
    follow: str | os.PathLike[str] | None,
    table: str | None,
) -> Recording:
    """Of a case file, the side is `table`: by default a, or b when it follows a trace."""
    if table not in (None, "a", "b"):
        raise CaseError(f"The table of a case file is a or b, not {table!r}.")
    target = absolute(out, Path.cwd())
    leader = None if follow is None else existing("The trace to follow", follow, Path.cwd())
    _check_traces(target, leader)
    side, prompts, options = build_alone(arguments, table or ("a" if leader is None else "b"), leader)
    return Recording(side, prompts, options, target, leader)


def _check_traces(target: Path, leader: Path | None) -> None:
    if leader and not holds_trace(leader):
        raise CaseError(f"{leader} is no trace. --follow needs a folder that `bisect-cli record` wrote.")
    if leader and target.resolve().is_relative_to(leader.resolve()):
        raise CaseError(f"{target} would replace the trace that it follows. Choose another name.")
    with refusal_as_case_error():
        check_free(target)
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise CaseError(f"{target} cannot be written: {target.parent} is no folder that you can write to.")
