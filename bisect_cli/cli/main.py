"""The entry point. However a command ends, it ends with the Contract's exit status and with its JSON."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

import typer

from bisect_cli.cli.app import app
from bisect_cli.cli.invocation import Invocation, scan
from bisect_cli.cli.streams import harden_streams
from bisect_cli.errors import CaseError, NoVerdict

WRONG_COMMAND, NO_VERDICT, INTERRUPTED = 2, 125, 130
_COMPLETE = "_BISECT_CLI_COMPLETE"  # set by the shell when it asks for completions
_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]


def main() -> NoReturn:
    harden_streams()
    for number in _STOP_SIGNALS:
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, _interrupt)
    sys.exit(invoke(sys.argv[1:]))


def invoke(argv: Sequence[str]) -> int:
    command: Any = typer.main.get_command(app)
    parameters = [parameter for sub in command.commands.values() for parameter in sub.params]
    take_values = {
        flag for p in parameters if p.param_type_name == "option" and not p.is_flag for flag in p.opts
    }
    invocation = scan(argv, take_values)
    try:
        if _COMPLETE in os.environ:
            command.main([], "bisect-cli", _COMPLETE)
        # Not through `command.main`, which turns a broken pipe to a side into status 1: "diverge".
        with command.make_context("bisect-cli", invocation.argv or ["--help"], obj=invocation) as context:
            return command.invoke(context)
    except typer.Exit as done:  # after --help or --version
        return done.exit_code if argv else WRONG_COMMAND
    except KeyboardInterrupt:
        return _fail(invocation, INTERRUPTED, "Interrupted.")
    except CaseError as error:
        return _fail(invocation, WRONG_COMMAND, str(error))
    except NoVerdict as error:
        return _fail(invocation, NO_VERDICT, str(error), error.log)
    except Exception as error:
        return _fail(invocation, *_explain(error))


def _interrupt(number: int, frame: FrameType | None) -> None:
    # A second signal must not cut short the work of stopping the sides and writing the JSON.
    for each in _STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    raise KeyboardInterrupt


def _explain(error: Any) -> tuple[int, str]:
    # Known by its shape: the class is click's or typer's own, by release.
    if hasattr(error, "format_message"):
        path = error.ctx.command_path if getattr(error, "ctx", None) else "bisect-cli"
        return WRONG_COMMAND, f"{error.format_message()} See `{path} --help`."
    if isinstance(error, MemoryError):
        return NO_VERDICT, "Out of memory. Try a shorter prompt, or fewer positions with --rows."
    if isinstance(error, OSError) and error.strerror:
        return NO_VERDICT, f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return NO_VERDICT, (
        f"bisect-cli itself failed, with {type(error).__name__}: {str(error)[:500].rstrip('.')}. "
        "Set BISECT_CLI_DEBUG=1 for the traceback, and please report it."
    )


def _fail(invocation: Invocation, status: int, message: str, log: str | None = None) -> int:
    from bisect_cli.case.secrets import scrub
    from bisect_cli.cli.outputs import write_failure
    from bisect_cli.report.text import plain

    message, log = scrub(message, invocation.secrets), log and scrub(log, invocation.secrets)
    lines = [f"  | {line}" for line in (log or "").splitlines()]
    if os.environ.get("BISECT_CLI_DEBUG") == "1":
        lines += scrub(traceback.format_exc(), invocation.secrets).splitlines()
    prefix = {WRONG_COMMAND: "Error: ", NO_VERDICT: "No verdict: "}.get(status, "")
    for line in (*lines, *f"{prefix}{message}".splitlines()):
        print(plain(line), file=sys.stderr)
    write_failure(invocation, message, log)
    return status
