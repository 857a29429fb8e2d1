"""A small process that ends a worker whose command has died.

A worker sees its pipe close and ends itself, unless it hangs in native code that holds Python's lock. So the
command starts this script beside it, with the worker's id and start time and the seconds to wait. The command
never writes to its standard input, and kills it when the worker has stopped.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil


def end_worker(pid: int, started: float, seconds: float) -> None:
    import psutil  # only now: in most runs this script just waits

    family: list[psutil.Process] = []
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        if abs(worker.create_time() - started) > 1:  # the id has gone to another process
            return
        family = [worker, *worker.children(recursive=True)]
        worker.wait(seconds)  # time for `Engine.close`
    kill_group(pid, family)


def kill_group(pid: int, family: Sequence[psutil.Process]) -> None:
    import psutil

    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    for member in family:  # those that left the group, and all of them on Windows
        with suppress(psutil.Error):
            member.kill()


if __name__ == "__main__":
    sys.stdin.buffer.read()
    end_worker(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
