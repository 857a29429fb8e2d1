"""`bisect-cli search`."""

from __future__ import annotations

import sys
from functools import partial

from bisect_cli.api import search_case
from bisect_cli.case.build import Wishes
from bisect_cli.cli.invocation import Invocation
from bisect_cli.cli.options import Results, Sweeps
from bisect_cli.cli.run import bundler_for, checked_case, deliver
from bisect_cli.cli.terminal import show_progress
from bisect_cli.report.text import plain


def search_command(invocation: Invocation, wishes: Wishes, sweeps: Sweeps, output: Results) -> int:
    case, _ = checked_case(invocation, wishes, output)
    bundler = bundler_for(output)
    with show_progress() as progress:
        case, report = search_case(
            case,
            sweeps.ranges or (),
            sweeps.versions or (),
            progress,
            _print,
            bundler.gather if bundler else None,
        )
    deliver(invocation, report, output, partial(bundler.pack, case, report) if bundler else None)
    return 0 if case.options.dry_run and report.error is None else report.exit_status


def _print(trial: str) -> None:
    print(plain(trial), file=sys.stderr, flush=True)
