"""The commands that start engines: `run`, `search`, `shrink` and `record`."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from bisect_cli.api import as_rerun, help_with_case, make_recording, run_case, search_case, shrink_case
from bisect_cli.bundle.contents import has_checkpoint, holds
from bisect_cli.bundle.read import Bundle, open_case
from bisect_cli.case.arguments import Arguments
from bisect_cli.case.fields import unused_notes
from bisect_cli.case.files import collect_inputs
from bisect_cli.case.launch import helps_rank_0
from bisect_cli.case.recording import build_recording
from bisect_cli.case.types import Case
from bisect_cli.cli.invocation import Invocation
from bisect_cli.cli.options import Results, Sweeps
from bisect_cli.cli.outputs import check_outputs, takes_stdout, write_outputs
from bisect_cli.cli.terminal import console, show_progress
from bisect_cli.report.model import Report
from bisect_cli.report.text import plain, size

if TYPE_CHECKING:
    from bisect_cli.bundle.write import Bundler


def run_command(invocation: Invocation, arguments: Arguments, output: Results) -> int:
    case, bundle = _opened_case(invocation, arguments)
    if helps_rank_0(case):
        invocation.json = None  # the report is rank 0's to write
        if done := help_with_case(case):
            _tell(done)
        return 0
    check_outputs(output, invocation.inputs)
    bundler = _bundler_for(output)
    with show_progress() as progress:
        report = as_rerun(run_case(case, progress, bundler.gather if bundler else None), bundle)
    return _deliver(invocation, case, report, output, bundler)


def search_command(invocation: Invocation, arguments: Arguments, sweeps: Sweeps, output: Results) -> int:
    case, _ = _checked_case(invocation, arguments, output)
    bundler = _bundler_for(output)
    ranges, versions = sweeps.ranges or (), sweeps.versions or ()
    with show_progress() as progress:
        case, report = search_case(
            case, ranges, versions, progress, _tell, bundler.gather if bundler else None
        )
    return _deliver(invocation, case, report, output, bundler)


def shrink_command(
    invocation: Invocation, arguments: Arguments, out: str, random_weights: bool, output: Results
) -> int:
    case, _ = _checked_case(invocation, arguments, output)
    bundler = _bundler_for(output)
    with show_progress() as progress:
        case, report = shrink_case(
            case, out, random_weights, progress, _tell, bundler.gather if bundler else None
        )
    if output.bundle and report.verdict == "agree":
        _tell(f"{output.bundle} is not written, since there is no fault to put in it.")
        output, bundler = replace(output, bundle=None), None
    return _deliver(invocation, case, report, output, bundler)


def record_command(arguments: Arguments, out: str, follow: str | None, table: str | None) -> int:
    recording = build_recording(arguments, out, follow, table and table.lower())
    for _, sentence in unused_notes(recording.prompts):
        _tell(sentence)
    with show_progress() as progress:
        make_recording(recording, progress)
    print(f"Recorded {plain(str(recording.out))}")
    return 0


def _checked_case(
    invocation: Invocation, arguments: Arguments, output: Results
) -> tuple[Case, Bundle | None]:
    """All that can be found wrong before an engine starts."""
    case, bundle = _opened_case(invocation, arguments)
    check_outputs(output, invocation.inputs)
    return case, bundle


def _opened_case(invocation: Invocation, arguments: Arguments) -> tuple[Case, Bundle | None]:
    with collect_inputs(invocation.inputs):
        case, bundle = open_case(arguments)
    invocation.secrets.update(a=case.a.settings, b=case.b.settings)
    return case, bundle


def _bundler_for(output: Results) -> Bundler | None:
    if output.bundle is None:
        return None
    from bisect_cli.bundle.write import Bundler

    return Bundler()


def _deliver(
    invocation: Invocation, case: Case, report: Report, output: Results, bundler: Bundler | None
) -> int:
    """Draws the report, on standard error if a view has standard output, writes the views, and gives the status."""
    from bisect_cli.report.views.terminal import print_report

    print_report(report, console(stderr=takes_stdout(output)), output.verbose)
    write_outputs(invocation, report, output, partial(bundler.pack, case, report) if bundler else None)
    if output.bundle:
        _describe_bundle(output.bundle, case, report)
    return 0 if case.options.dry_run and report.error is None else report.exit_status


def _describe_bundle(path: str, case: Case, report: Report) -> None:
    from bisect_cli.bundle.write import code_left_out

    written = Bundle(path)
    _tell(f"Wrote {path} ({size(written.path.stat().st_size)}). {holds(written.names)}")
    for sentence in code_left_out(case, report):
        _tell(sentence)
    if report.shrink and report.shrink.folder:
        if not has_checkpoint(written.names):
            _tell(f"The checkpoint is too large for a bundle. Share {report.shrink.folder} beside it.")
        elif not report.shrink.random_weights:
            _tell("The shrunk checkpoint holds a part of YOUR weights.")


def _tell(line: str) -> None:
    print(plain(line), file=sys.stderr, flush=True)
