"""A search on real engines: one pool for all its trials."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bisect_cli.case.types import Case, Side
from bisect_cli.compare import compare_in
from bisect_cli.errors import refusal_as_no_verdict
from bisect_cli.explain.outcome import Outcome
from bisect_cli.progress import Progress
from bisect_cli.recording import requests
from bisect_cli.recording.sources import Sources
from bisect_cli.report.model import Report
from bisect_cli.searching.axes import LENGTH, Axis
from bisect_cli.searching.course import Course
from bisect_cli.searching.trials import Tell, Trials
from bisect_cli.workers.pool import Pool


def search_live(
    case: Case,
    axes: Sequence[Axis],
    progress: Progress,
    tell: Tell,
    inspect: Callable[[Outcome], None] | None = None,
) -> tuple[Case, Report]:
    """The smallest case, and its report. `inspect` sees each repeated trial, of which that case's is the last."""
    with Pool(case.options.cache, case.options.timeout, progress) as pool:
        last_b: Side | None = None

        def compare(trial: Case, anew: bool) -> Report:
            nonlocal last_b
            # Stopped here, an earlier B never makes the pool push A out.
            if last_b and last_b.settings not in (trial.a.settings, trial.b.settings):
                pool.runner(last_b).stop()
            last_b = trial.b
            pool.drop_traces()
            with refusal_as_no_verdict():
                return compare_in(
                    pool, trial, progress, rerun_b=anew, confirming=anew, inspect=inspect if anew else None
                )

        ids: Sequence[int] = ()
        if case.prompts and not case.prompts[-1].length and any(axis.key == LENGTH for axis in axes):
            [ids] = requests.tokenize(Sources(pool).add(case.a), case.prompts[-1:])
        course = Course(case, Trials(compare, tell), ids)
        report = course.run(axes)
        return course.case, report
