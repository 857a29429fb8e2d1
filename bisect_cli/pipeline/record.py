"""`record`: one side's trace, kept where the user says."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bisect_cli.case.types import Options, Prompt, Side
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.pipeline import requests, watch
from bisect_cli.pipeline.sources import Sources
from bisect_cli.progress import Progress, silent
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.recording import Job
from bisect_hooks.core.trace import Trace, is_trace


def record_side(
    side: Side,
    prompts: Sequence[Prompt],
    options: Options,
    out: Path,
    follow: Path | None,
    progress: Progress = silent,
) -> Trace:
    if out.exists() and not is_trace(out) and not (out.is_dir() and not any(out.iterdir())):
        raise CaseError(f"{out} exists and is not a trace, so it is left alone. Choose another name for -o.")
    leader = Trace(follow) if follow else None
    with Pool(options.cache, options.timeout, progress) as pool:
        source = Sources(pool).add(side)
        progress("Loading the model", None)
        if leader:
            asked = requests.work_of(leader, options.steps).following(leader)
        else:
            prompts = prompts or (requests.DEFAULT_PROMPT,)
            asked = requests.work_for(prompts, requests.tokenize(source, prompts), options.steps).requests
        also = leader.manifest.watch.positions if leader else ()
        chosen = watch.choose(source.description, asked, "all" if also is None else options.rows, also or ())
        progress("Running the model", None)
        try:
            with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as beside:
                source.runner.record_into(Job(asked, chosen), Path(beside) / "new")
                _replace(out, Path(beside))
        except OSError as error:
            raise NoVerdict(
                f"{out} cannot be written ({error.strerror}). Choose another place for -o."
            ) from None
    return Trace(out)


def _replace(out: Path, beside: Path) -> None:
    """A folder cannot be renamed over another, so the old one steps aside, and comes back if the new one fails."""
    old = beside / "old"
    try:
        if out.exists():
            os.replace(out, old)
        os.replace(beside / "new", out)
    finally:
        if old.exists() and not out.exists():
            shutil.move(old, out)
