"""CPU seconds and peak memory of a command, with every process that it starts."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

POLL = 0.1  # seconds


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    memory: int  # the peak, over time, of all processes' resident bytes together
    stdout: str


def measure(
    command: Sequence[str], environment: Mapping[str, str] | None = None, allowed: int | None = None
) -> Cost:
    """Workers are killed rather than waited for, so their time is read while they live.

    The command is stopped, and the benchmark fails, once its processes hold more than `allowed` bytes.
    """
    start, seconds, peak = time.monotonic(), {}, 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        root = psutil.Popen(
            command,
            stdout=out,
            stderr=log,
            stdin=subprocess.DEVNULL,
            env={**os.environ, **(environment or {})},
        )
        while root.poll() is None:
            resident = 0
            with suppress(psutil.Error):
                for process in (root, *root.children(recursive=True)):
                    with suppress(psutil.Error):
                        seconds[process.pid] = sum(process.cpu_times()[:2])
                        resident += process.memory_info().rss
            peak = max(peak, resident)
            if allowed is not None and resident > allowed:
                root.terminate()
                raise SystemExit(f"{' '.join(command)} held {resident:,} bytes, of {allowed:,} allowed.")
            time.sleep(POLL)
        out.seek(0)
        log.seek(0)
        if root.returncode not in (0, 1) or not (text := out.read()):
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
    return Cost(sum(seconds.values()), time.monotonic() - start, peak, text)
