"""`record`: one side's trace, kept where the user says."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bisect_cli.case.types import Options, Prompt, Side
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.progress import Progress, silent
from bisect_cli.recording import requests, trace_prompts, watch
from bisect_cli.recording.passes import unforced
from bisect_cli.recording.sources import Source, Sources, for_prompts
from bisect_cli.workers.launch import digest
from bisect_cli.workers.pool import Pool
from bisect_cli.workers.runner import Runner
from bisect_hooks.capture.destination import check_free, put_in_place
from bisect_hooks.core.manifest import UNWATCHED_FOLDER
from bisect_hooks.core.recording import Job
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import UNWATCHED, Request, Watch
from bisect_hooks.core.wire import to_json


def record_side(
    side: Side,
    prompts: Sequence[Prompt],
    options: Options,
    out: Path,
    follow: Path | None,
    progress: Progress = silent,
) -> None:
    check_free(out)
    leader = Trace(follow) if follow else None
    if leader:
        prompts = trace_prompts.prompts_beside(leader, prompts)
        trace_prompts.require_same_prompts(leader, prompts)
    with Pool(options.cache, options.timeout, progress) as pool:
        source = Sources(pool).add(for_prompts(side, prompts, [leader] if leader else []))
        progress("Loading the model", None)
        if leader:
            asked = _following(source, leader, prompts, options.steps)
        else:
            prompts = prompts or (requests.DEFAULT_PROMPT,)
            work = requests.work_for(prompts, requests.tokenize(source, prompts), options.steps)
            asked = work.fitted_to(source.description).requests
        chosen = _watch(source, asked, options, leader)
        progress("Running the model", None)
        try:
            with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as beside:
                if source.runner.ranks > 1:
                    _record_rank(source.runner, Job(asked, chosen), out, Path(beside))
                    return
                new = Path(beside) / "new"
                source.runner.record_into(Job(asked, chosen), new)
                if source.description.disturbed:  # whoever compares the trace cannot run this side again
                    progress("Running the model unwatched", None)
                    again = requests.work_of(Trace(new), None).following(Trace(new))
                    source.runner.record_into(Job(again, UNWATCHED), new / UNWATCHED_FOLDER)
                Trace(new)  # one that cannot be read must not take a sound one's place
                put_in_place(out, Path(beside))
        except OSError as error:
            raise NoVerdict(
                f"{out} cannot be written ({error.strerror}). Choose another place for -o."
            ) from None


def _watch(source: Source, asked: Sequence[Request], options: Options, leader: Trace | None) -> Watch:
    """A follower records all that its leader did, so that each row has a partner."""
    if leader is None:
        return watch.choose(source.description, asked, options.rows)
    theirs = leader.manifest.watch
    rows = "all" if theirs.positions is None else options.rows
    chosen = watch.choose(source.description, asked, rows, also=theirs.positions or ())
    return chosen if options.rows == "all" else replace(chosen, tiles=theirs.tiles)


def _following(
    source: Source, leader: Trace, prompts: Sequence[Prompt], steps: int | None
) -> tuple[Request, ...]:
    """The leader's requests and tokens, with the ids that this side would have made of the same texts."""
    work = requests.work_of(leader, steps).with_files(prompts)
    prompts = [
        replace(own, media=given.media) for own, given in zip(trace_prompts.prompts_of(leader), prompts)
    ]
    own = unforced(work, requests.try_tokenize(source, prompts) or [()] * len(prompts))
    return tuple(replace(r, own=o.prompts) for r, o in zip(work.following(leader), own))


def _record_rank(runner: Runner, job: Job, out: Path, beside: Path) -> None:
    """One of several ranks, which may or may not share a file system.

    They write to a folder named after this launch, so no earlier run's part can be among theirs. Only when all
    have finished does it take the place of `out`: on each file system, by the rank that is first to move it.
    """
    asked = digest(to_json(job))
    words = runner.exchange(asked + secrets.token_hex(8))
    if others := [rank for rank, word in enumerate(words) if not word.startswith(words[0][: len(asked)])]:
        raise CaseError(
            f"Rank {others[0]} has other prompts, steps or rows than rank 0. Give every rank the same input."
        )
    launch = words[0][len(asked) :]
    shared = out.with_name(f".{out.name}.{launch}")
    try:
        runner.record_into(replace(job, launch=launch), shared)
        runner.exchange("written")
    finally:
        # After a failure too, so that it is deleted with `beside`, and never while another rank moves it.
        with suppress(FileNotFoundError):
            os.rename(shared, beside / "new")
    if (beside / "new").exists():
        put_in_place(out, beside)
    runner.exchange("in place")
