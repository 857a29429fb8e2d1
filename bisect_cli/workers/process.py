"""One worker process: its pipes, its log, and every way in which it can end."""

from __future__ import annotations

import errno
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import bisect_hooks
from bisect_cli.workers.guard import kill_group
from bisect_hooks.core.worker import CLOSE_SECONDS

BOOT = Path(bisect_hooks.__file__).parent / "core" / "boot.py"
GUARD = Path(__file__).with_name("guard.py")
_POLL_SECONDS = 0.1
_DUMP_SECONDS = 0.3  # after a timeout, for the worker to write where it hangs
_LOG_BYTES = 1 << 16


class Failure(Exception):
    """What went wrong, as the rest of a sentence that begins with the side's name."""

    def __init__(self, predicate: str, log: str | None = None, refused: bool = False) -> None:
        super().__init__(predicate)
        self.log, self.refused = log, refused


def _start_guard(worker: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
    started = 0.0
    with suppress(psutil.Error):  # it has ended already
        started = psutil.Process(worker.pid).create_time()
    return subprocess.Popen(
        [sys.executable, "-P", str(GUARD), str(worker.pid), str(started), str(CLOSE_SECONDS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


class Process:
    def __init__(
        self, python: str, environment: Mapping[str, str], log: Path, ignored: Sequence[Path]
    ) -> None:
        self.stamps: dict[str, str] = {}  # of every file that it has used so far
        self._log = log
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._timeout: float | None = None
        self._sent: float | None = None  # when the call that is still unanswered began
        with log.open("ab") as errors:
            try:
                # A group of its own: Ctrl-C reaches only the command, which then ends the whole group.
                self._child = subprocess.Popen(
                    [python, str(BOOT), *map(str, ignored)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=environment,
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
            except (OSError, ValueError) as error:
                raise Failure(
                    f"cannot start {python} ({error}). Check python= and env.", refused=True
                ) from None
        self._guard = _start_guard(self._child)
        self._stopping = threading.Lock()
        self._stopped = False
        for pump in (self._read, self._write):
            threading.Thread(target=pump, daemon=True).start()

    def send(self, call: str, arguments: Mapping[str, Any], timeout: float | None) -> None:
        self._sent, self._timeout = time.monotonic(), timeout
        message = {"call": call, "timeout": timeout and min(timeout, 1e6), "arguments": arguments}
        self._outgoing.put(json.dumps(message, default=str).encode() + b"\n")

    def receive(self, doing: str, cancelled: Callable[[], bool]) -> Any:
        hint = None
        while (reply := self._next(doing, cancelled)) is not None and reply["bisect"] == "hint":
            hint = reply["value"]
        if reply is None:
            raise self._death(doing, hint)
        self._sent = None
        self.stamps |= reply.get("files", {})
        kind, value = reply["bisect"], reply["value"]
        if kind == "refusal":
            raise Failure(f"refused: {value}", refused=True)
        if kind == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if kind == "exception":
            raise Failure(f"failed while {doing}: {value}", self._log_end())
        return value

    def stop(self) -> None:
        with self._stopping:
            if self._stopped:
                return
            family: list[psutil.Process] = []
            try:
                if self._child.poll() is None:
                    with suppress(psutil.Error):
                        family = psutil.Process(self._child.pid).children(recursive=True)
                self._outgoing.put(b"")
                with suppress(subprocess.TimeoutExpired):  # time for `Engine.close`; little if it is busy
                    self._child.wait(CLOSE_SECONDS if self._sent is None else _DUMP_SECONDS)
            finally:
                self._kill(family)
                self._stopped = True

    def _kill(self, family: Sequence[psutil.Process]) -> None:
        kill_group(self._child.pid, family)
        self._child.kill()
        self._child.wait()
        with self._guard:  # which closes its pipe, and waits for it
            self._guard.kill()

    def _next(self, doing: str, cancelled: Callable[[], bool]) -> dict[str, Any] | None:
        """None when the process has ended. Its children may hold the pipe open, so its end is polled."""
        assert self._sent is not None
        while True:
            ended = self._child.poll() is not None
            with suppress(queue.Empty):
                return self._replies.get(timeout=_POLL_SECONDS)
            if cancelled():
                raise Failure("was interrupted.")
            if ended:
                return None
            if self._timeout and time.monotonic() > self._sent + self._timeout + _DUMP_SECONDS:
                raise Failure(
                    f"gave no answer in {self._timeout:g} seconds while {doing}. If it is only slow, raise --timeout.",
                    self._log_end(),
                )

    def _death(self, doing: str, hint: str | None) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(CLOSE_SECONDS)
        status = self._child.returncode
        if status is None:
            how = "closed its pipe"
        elif status < 0:
            name = {number.value: number.name for number in signal.Signals}.get(-status, f"signal {-status}")
            how = f"was killed by {name}" if name in ("SIGKILL", "SIGTERM") else f"crashed with {name}"
            if name == "SIGKILL":
                hint = "The system does that when memory runs out: try a shorter prompt or a narrower dtype."
        else:  # Windows gives a crash as a large status, known by its hexadecimal form
            how = f"exited with status {status}" if status < 256 else f"crashed with status {status:#X}"
        return Failure(f"{how} while {doing}. {hint or 'The end of its log may say why.'}", self._log_end())

    def _log_end(self) -> str:
        with suppress(OSError), self._log.open("rb") as file:
            start = file.seek(max(self._log.stat().st_size - _LOG_BYTES, 0))
            text = file.read().decode(errors="replace")
            return text[1000:] if start else text  # the cut may have halved a secret
        return ""

    def _read(self) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as lines:
            for line in lines:
                if line.startswith(b'{"bisect"') and line.endswith(b"\n"):  # else a wrapper script's chatter
                    self._replies.put(json.loads(line))
        self._replies.put(None)

    def _write(self) -> None:
        """In a thread, because a process that does not read would block us past any timeout."""
        assert self._child.stdin is not None
        with suppress(OSError), self._child.stdin as pipe:
            while line := self._outgoing.get():
                pipe.write(line)
                pipe.flush()
