"""A shrink on real engines: one pool for all its trials, whose processes load one candidate after another."""

from __future__ import annotations

import shutil
from pathlib import Path

from bisect_cli.case.arguments import Arguments
from bisect_cli.case.build import build_case
from bisect_cli.case.types import Case
from bisect_cli.compare import Inspect, compare_in
from bisect_cli.errors import refusal_as_no_verdict
from bisect_cli.judge.results import Note
from bisect_cli.progress import Progress, silent
from bisect_cli.report.likeness import first_of_its_kind
from bisect_cli.report.model import Report, Shrink
from bisect_cli.report.text import size
from bisect_cli.searching.results import SAME
from bisect_cli.searching.trials import Compare, Tell, Trials
from bisect_cli.shrinking.course import Checkpoints, Course
from bisect_cli.shrinking.folder import write_folder
from bisect_cli.shrinking.script import SCRIPT
from bisect_cli.shrinking.script.trial import shortfall
from bisect_cli.shrinking.script.write import obstacle
from bisect_cli.workers.pool import Pool

_NOT_REPEATED = Note(
    kind="not_repeatable",
    message="Run anew from the folder, the case did not show the fault each time. This report is of an earlier run.",
)


def shrink_in(
    pool: Pool,
    case: Case,
    checkpoints: Checkpoints,
    folder: Path,
    random_weights: bool,
    tell: Tell,
    progress: Progress = silent,
    inspect: Inspect | None = None,
) -> tuple[Case, Report]:
    """The case in `folder`, and its report. The user's own, if nothing is written."""
    trials = Trials(_comparing(pool, progress, inspect), tell, first_of_its_kind)
    trials.ask(case, {})
    original = trials.report(case)

    def unshrunk(why: str) -> tuple[Case, Report]:
        report = (trials.again(case) if original.verdict == "diverge" else None) or original
        summary = [f"{why} Nothing was written to {folder}."]
        shrink = Shrink(fault=original.first, runs=len(trials.log), summary=summary, trials=trials.log)
        return case, report.model_copy(update={"shrink": shrink})

    if why := _nothing_to_follow(original):
        return unshrunk(why)
    course = Course(case, checkpoints, trials, pool.scratch)
    course.run(random_weights)
    if course.folder is None:
        return unshrunk(
            "No copy of the checkpoint showed the fault, once the prompts were given as token ids."
        )

    report, notes = trials.report(course.case), course.notes
    file = write_folder(folder, course.folder, course.checkpoints, course.case, report)
    try:
        # As its reader will run it: from the file, in processes that have loaded nothing else.
        pool.keep_only([])
        written = build_case(Arguments(str(file), trust=True))
        repeated = trials.ask(written, {"case": file.name}) == SAME and trials.again(written)
        about_script = _about_script(pool, written, report, folder, progress)
    except BaseException:
        # The folder is whole, and stays. But with no report to say so, real weights must not pass for random.
        if random_weights and not course.is_random:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    if not repeated:
        notes.append(_NOT_REPEATED)
    if about_script:
        notes.append(Note(kind="script", message=about_script))
    before, after = (sum(each.size for each in both) for both in (checkpoints, course.checkpoints))
    weights = "random weights" if course.is_random else "your weights"
    fault = original.first
    if fault and course.is_random:  # its detail quotes values of the user's model, which may be weights
        fault = fault.model_copy(update={"detail": None})
    shrink = Shrink(
        fault=fault,
        folder=str(folder),
        layers=report.coverage.layers,
        bytes=after,
        random_weights=course.is_random,
        runs=len(trials.log),
        summary=[
            f"{folder} has the same fault in {size(after)} of {weights}, from {size(before)}.",
            *course.summary,
            *([] if about_script else [f"{SCRIPT} was run, and shows the difference without bisect-cli."]),
        ],
        trials=trials.log,
        notes=notes,
    )
    return written, (repeated or report).model_copy(update={"shrink": shrink})


def _about_script(pool: Pool, case: Case, report: Report, folder: Path, progress: Progress) -> str | None:
    """None if there is a script, and its two sides differ."""
    if why := obstacle(case, report):
        return f"There is no {SCRIPT}, since {why}."
    pool.keep_only([])  # the script needs the sides' devices
    progress(f"Running {SCRIPT}", None)
    return shortfall(pool, case, folder)


def _nothing_to_follow(report: Report) -> str | None:
    if report.verdict != "diverge":
        return (
            "The sides agree, so there is no fault to keep."
            if report.verdict == "agree"
            else "There is no verdict."
        )
    if report.first is None:
        return "No operation is at fault, so a smaller model could not be told to have the same fault."
    if report.first.stage in ("tokens", "inputs"):
        return "The fault comes before the model, so its report needs no weights."
    return None


def _comparing(pool: Pool, progress: Progress, inspect: Inspect | None) -> Compare:
    last: list[Case] = []

    def compare(trial: Case, anew: bool) -> Report:
        for earlier in last:
            pool.change_models(
                {
                    old.settings["model"]: new.settings["model"]
                    for old, new in ((earlier.a, trial.a), (earlier.b, trial.b))
                }
            )
        last[:] = [trial]
        pool.drop_traces()
        with refusal_as_no_verdict():
            return compare_in(
                pool, trial, progress, rerun_b=anew, confirming=anew, inspect=inspect if anew else None
            )

    return compare
