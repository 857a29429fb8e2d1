"""`bisect-cli show`."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from bisect_cli.bundle.contents import has_checkpoint, holds
from bisect_cli.bundle.read import Bundle, is_bundle
from bisect_cli.case.paths import existing
from bisect_cli.case.quoting import quote
from bisect_cli.case.secrets import redact, redact_loaded
from bisect_cli.case.sides import holds_trace
from bisect_cli.cli.invocation import Invocation
from bisect_cli.cli.options import Output
from bisect_cli.cli.outputs import check_outputs, takes_stdout, targets, write_outputs
from bisect_cli.cli.terminal import console
from bisect_cli.errors import CaseError, refusal_as_case_error
from bisect_cli.report.text import clip, plain
from bisect_hooks.core.trace import Trace


def show_command(
    invocation: Invocation, name: str, layer: int | None, tensor: str | None, output: Output
) -> int:
    """Exits 0 whatever the verdict was: the command only draws."""
    path = existing("The report or trace", name, Path.cwd())
    if layer is not None and layer < 0:
        raise CaseError(f"Layers count from 0, so there is no layer {layer}.")
    with refusal_as_case_error():
        if path.is_dir():
            _show_trace(path, layer, tensor, output)
        else:
            check_outputs(output, {path})
            _show_report(invocation, path, layer, tensor, output)
    return 0


def _show_trace(path: Path, layer: int | None, tensor: str | None, output: Output) -> None:
    from bisect_cli.report.views.trace_view import print_trace

    if not holds_trace(path):
        raise CaseError(
            f"{path} is a folder with no trace in it. Give what `record -o` or `run --json` wrote."
        )
    if views := list(targets(output)):
        raise CaseError(f"--{views[0]} is a view of a report, and {path} is a trace. Compare it with `run`.")
    trace = Trace(path)
    own, given = trace.manifest.description, trace.manifest.settings  # another program may have written them
    own = replace(own, settings=redact_loaded(own.settings, given))
    trace.manifest = replace(trace.manifest, description=own, settings=redact(given))
    print_trace(trace, console(), layer, tensor)


def _show_report(
    invocation: Invocation, path: Path, layer: int | None, tensor: str | None, output: Output
) -> None:
    from bisect_cli.report.views.drill import print_drill
    from bisect_cli.report.views.json_file import read_report
    from bisect_cli.report.views.terminal import print_report

    bundle = Bundle(path) if is_bundle(path) else None
    report = bundle.report if bundle else read_report(path)
    screen = console(stderr=takes_stdout(output))
    if layer is not None or tensor is not None:
        print_drill(report, screen, layer, tensor)
    elif not targets(output):
        print_report(report, screen, output.verbose)
        if report.command:
            print(
                "The commands above are as this file has them. Read one before you run it.", file=sys.stderr
            )
        if bundle:
            screen.print(plain(f"This is a bundle. {clip(holds(bundle.names), 300)}"))
            again = f"To run it again: {quote(['bisect-cli', 'run', str(path)])}"
            if not has_checkpoint(bundle.names):
                again += " -s model=MODEL"
            screen.print(plain(again), soft_wrap=True)
            if any(name.startswith("code/") for name in bundle.names):
                screen.print(plain("Its code runs only with --trust, or your yes. Read it first."))
    write_outputs(invocation, report, output)
