"""The console that reports are drawn on, progress on standard error, and the one question that is asked."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from bisect_cli.progress import Progress
from bisect_cli.report.text import plain

_PIPED_WIDTH = 100
_QUIET_SECONDS = 15  # a log gets a line this often, so that a long run shows life and a short one nothing


def console(stderr: bool = False) -> Console:
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, width=_PIPED_WIDTH if piped else None, markup=False, emoji=False, highlight=False
    )


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    screen = console(stderr=True)
    if not sys.stderr.isatty() or screen.is_dumb_terminal:
        yield _Log()
        return
    columns = (
        bars.SpinnerColumn("line"),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(20),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as display:
        task = display.add_task("Starting", total=None)

        def update(what: str, share: float | None) -> None:
            display.tasks[0].total = None if share is None else 1.001  # a full bar would stop the clock
            display.update(task, description=plain(what), completed=share or 0)

        yield update


class _Log:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, what: str, share: float | None) -> None:
        if time.monotonic() - self._last >= _QUIET_SECONDS:
            self._last = time.monotonic()
            print(plain(what) + ("" if share is None else f" ({share:.0%})"), file=sys.stderr, flush=True)


def ask_trust(what: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print(f"{plain(what)}\nRun them? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
