"""The Python API: `run`, `search`, `assert_agree` and `record`. The commands stand on the steps below them."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from bisect_cli.bundle.command import reproducing_command
from bisect_cli.bundle.read import Bundle, open_case
from bisect_cli.case.arguments import Arguments
from bisect_cli.case.chats import is_conversation
from bisect_cli.case.launch import require_one_process
from bisect_cli.case.recording import Recording, build_recording
from bisect_cli.case.sides import SideArgument
from bisect_cli.case.types import Case
from bisect_cli.errors import NoVerdict, refusal_as_case_error, refusal_as_no_verdict
from bisect_cli.progress import Progress, silent
from bisect_cli.report.model import Report
from bisect_hooks.core.trace import Trace

if TYPE_CHECKING:
    from bisect_cli.explain.outcome import Outcome
    from bisect_cli.searching.axes import Spans

PathLike = str | os.PathLike[str]
Request = str | Sequence[int] | Mapping[str, Any]  # a text, token ids, or a line of a prompts file


class RecordOptions(TypedDict, total=False):
    settings: Mapping[str, Any]
    prompts: str | Sequence[Request]
    prompts_file: PathLike
    field: str
    image: PathLike | Sequence[PathLike]
    audio: PathLike | Sequence[PathLike]
    chat: bool
    steps: int
    rows: str | Sequence[int]
    timeout: float
    trust: bool
    cache: bool
    progress: Progress


class RunOptions(RecordOptions, total=False):
    a_settings: Mapping[str, Any]
    b_settings: Mapping[str, Any]
    threshold: float | Literal["auto"]
    atol: float
    rtol: float
    max_kl: float
    referee: PathLike
    ignore: str | Sequence[str]
    require: str | Sequence[str]
    dry_run: bool
    repeat: int
    concurrency: int


def run(a: SideArgument, b: SideArgument | None = None, **options: Unpack[RunOptions]) -> Report:
    """Compare the trusted side `a` with the suspect side `b`, as `bisect-cli run` does.

    A side is a model, a file of settings, a trace, a bundle, or a table of settings. Without `b`, both start from
    `a`. Raises CaseError if the case is wrong or a trace does not open, and NoVerdict if a side refuses,
    crashes or hangs.
    """
    case, bundle = open_case(_arguments(a, b, options, RunOptions))
    require_one_process(case)  # only rank 0 would have a report to return
    return as_rerun(run_case(case, options.get("progress", silent)), bundle)


def search(
    a: SideArgument,
    b: SideArgument | None = None,
    *,
    ranges: Spans = (),
    versions: Spans = (),
    **options: Unpack[RunOptions],
) -> Report:
    """Find what brings a fault on, as `bisect-cli search` does: the smallest case's report, with `search` set.

    `ranges` is as `{"cache_length": (64, 4096)}`, and `versions` as `{"transformers": (GOOD, BAD)}`.
    """
    case, _ = open_case(_arguments(a, b, options, RunOptions))
    progress = options.get("progress", silent)
    return search_case(case, ranges, versions, progress, lambda trial: progress(trial, None))[1]


def assert_agree(a: SideArgument, b: SideArgument | None = None, **options: Unpack[RunOptions]) -> Report:
    """Like `run`, but raises AssertionError, with the report's text, unless the verdict is "agree"."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    try:
        report = run(a, b, **options)
    except NoVerdict as error:
        raise AssertionError(f"No verdict: {error}\n{error.log or ''}".rstrip()) from None
    if report.verdict != "agree":
        raise AssertionError(_as_text(report))
    return report


def record(
    side: SideArgument,
    out: PathLike,
    *,
    follow: PathLike | None = None,
    table: Literal["a", "b"] | None = None,
    **options: Unpack[RecordOptions],
) -> Path:
    """Record one side as a trace in the folder `out`, on the tokens of the trace `follow` if one is given.

    Of a case file it takes `table`: by default a, or b when it follows a trace.
    """
    recording = build_recording(_arguments(side, None, options, RecordOptions), out, follow, table)
    make_recording(recording, options.get("progress", silent))
    return recording.out


def run_case(
    case: Case, progress: Progress = silent, inspect: Callable[[Outcome], None] | None = None
) -> Report:
    from bisect_cli.compare import compare  # late, so that a wrong case is refused at once

    _check_traces(case.a.trace, case.b.trace)
    with refusal_as_no_verdict():
        report = compare(case, progress, inspect)
    return _with_command(report, case)


def help_with_case(case: Case) -> str | None:
    """In the place of `run_case`, on every rank but the first."""
    from bisect_cli.recording.ranks import help_rank_0

    _check_traces(case.b.trace)
    return help_rank_0(case)


def as_rerun(report: Report, bundle: Bundle | None) -> Report:
    return report if bundle is None else report.model_copy(update={"rerun": bundle.rerun(report)})


def search_case(
    case: Case,
    ranges: Spans,
    versions: Spans,
    progress: Progress,
    tell: Callable[[str], None],
    inspect: Callable[[Outcome], None] | None = None,
) -> tuple[Case, Report]:
    """The smallest case, and its report. `tell` gets a line for each trial."""
    from bisect_cli.searching.axes import read_axes

    axes = read_axes(case, ranges, versions)
    if case.options.dry_run:
        return case, run_case(case, progress)

    from bisect_cli.searching.live import search_live
    from bisect_cli.searching.sentences import trial_line

    _check_traces(case.a.trace)
    case, report = search_live(case, axes, progress, lambda *trial: tell(trial_line(*trial)), inspect)
    return case, _with_command(report, case)


def shrink_case(
    case: Case,
    out: str,
    random_weights: bool,
    progress: Progress,
    tell: Callable[[str], None],
    inspect: Callable[[Outcome], None] | None = None,
) -> tuple[Case, Report]:
    """The case that was written to `out`, and its report. `tell` gets a line for each trial."""
    from bisect_cli.shrinking.request import check_case, checked_folder, checkpoints_of

    check_case(case)
    folder = checked_folder(out)
    if case.options.dry_run:
        return case, run_case(case, progress)
    checkpoints = checkpoints_of(case, progress)

    from bisect_cli.searching.sentences import trial_line
    from bisect_cli.shrinking.live import shrink_in
    from bisect_cli.workers.pool import Pool

    with Pool(case.options.cache, case.options.timeout, progress) as pool:
        case, report = shrink_in(
            pool,
            case,
            checkpoints,
            folder,
            random_weights,
            lambda *trial: tell(trial_line(*trial)),
            progress,
            inspect,
        )
    return case, _with_command(report, case)


def make_recording(recording: Recording, progress: Progress = silent) -> None:
    from bisect_cli.recording.one_side import record_side

    _check_traces(recording.follow)
    with refusal_as_no_verdict():
        record_side(
            recording.side, recording.prompts, recording.options, recording.out, recording.follow, progress
        )


def _check_traces(*paths: Path | None) -> None:
    """A trace that does not open is a wrong input, as a broken case file is."""
    with refusal_as_case_error():
        for path in filter(None, paths):
            Trace(path)


def _with_command(report: Report, case: Case) -> Report:
    return report.model_copy(update={"command": reproducing_command(case, report)})


def _arguments(a: SideArgument, b: SideArgument | None, given: Mapping[str, Any], allowed: type) -> Arguments:
    if unknown := sorted(set(given) - set(allowed.__annotations__)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}; settings go in settings={{...}}")
    options = {key: value for key, value in given.items() if value is not None and key != "progress"}
    prompts, file = options.pop("prompts", ()), options.pop("prompts_file", None)
    is_one_request = isinstance(prompts, str | Mapping) or is_conversation(prompts)
    media = []
    for kind in ("image", "audio"):
        names = options.pop(kind, ())
        media += [(kind, name) for name in (names if isinstance(names, list | tuple) else [names])]
    return Arguments(
        a,
        b,
        shared=options.pop("settings", ()),
        only_a=options.pop("a_settings", ()),
        only_b=options.pop("b_settings", ()),
        requests=[prompts] if is_one_request else list(prompts),
        prompts_files=[] if file is None else [file],
        trust=options.pop("trust", False) is True,
        field=options.pop("field", None),
        options=options,
        media=media,
    )


def _as_text(report: Report) -> str:
    from rich.console import Console

    from bisect_cli.report.views.terminal import print_report

    text = io.StringIO()
    print_report(report, Console(file=text, width=100, color_system=None), verbose=True)
    return text.getvalue()
