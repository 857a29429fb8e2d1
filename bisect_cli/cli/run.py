"""`bisect-cli run` and `bisect-cli record`."""

from __future__ import annotations

from bisect_cli.api import make_recording, run_case
from bisect_cli.case.build import Wishes, build_case
from bisect_cli.case.files import collect_inputs
from bisect_cli.case.recording import build_recording
from bisect_cli.case.types import Case
from bisect_cli.cli.invocation import Invocation
from bisect_cli.cli.options import Output
from bisect_cli.cli.outputs import check_outputs, takes_stdout, write_outputs
from bisect_cli.cli.terminal import console, show_progress
from bisect_cli.report.model import Report
from bisect_cli.report.text import plain


def run_command(invocation: Invocation, wishes: Wishes, output: Output) -> int:
    case = checked_case(invocation, wishes, output)
    with show_progress() as progress:
        report = run_case(case, progress)
    deliver(invocation, report, output)
    return 0 if case.options.dry_run and report.error is None else report.exit_status


def checked_case(invocation: Invocation, wishes: Wishes, output: Output) -> Case:
    """All that can be found wrong before an engine starts."""
    with collect_inputs(invocation.inputs):
        case = build_case(wishes)
    invocation.secrets.update(a=case.a.settings, b=case.b.settings)
    check_outputs(output, invocation.inputs)
    return case


def deliver(invocation: Invocation, report: Report, output: Output) -> None:
    """Draw the report, on standard error if a view has taken standard output, and write the views."""
    from bisect_cli.report.terminal import print_report

    print_report(report, console(stderr=takes_stdout(output)), report.command)
    write_outputs(invocation, report, output)


def record_command(wishes: Wishes, out: str, follow: str | None, table: str | None) -> int:
    recording = build_recording(wishes, out, follow, table and table.lower())
    with show_progress() as progress:
        make_recording(recording, progress)
    print(f"Recorded {plain(str(recording.out))}")
    return 0
