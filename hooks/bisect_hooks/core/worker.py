"""Keeps one engine loaded, and answers the command's calls.

A call is a JSON line `{"call": NAME, "timeout": SECONDS, "arguments": {...}}`. A reply is a line
`{"bisect": KIND, "value": ..., "files": {PATH: STAMP}}`, where KIND is `result`, `refusal`, `exception` or
`full` (the disk);
lines of the kind `hint` may come before it. The first call is `load`.
"""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import json
import os
import queue
import signal
import sys
import threading
import time
from typing import Any, BinaryIO, NoReturn

from bisect_hooks.core.calls import Calls
from bisect_hooks.core.errors import Refusal, crash_listeners
from bisect_hooks.core.stamps import FileTracker
from bisect_hooks.core.user_code import print_traceback
from bisect_hooks.core.wire import to_json

CLOSE_SECONDS = 5.0  # what `Engine.close` may take


class Worker:
    def __init__(self, calls: BinaryIO, replies: BinaryIO, tracker: FileTracker) -> None:
        self._incoming, self._replies, self._tracker = calls, replies, tracker
        self._calls = Calls()
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._busy = False

    def serve(self) -> NoReturn:
        faulthandler.enable()
        crash_listeners.append(lambda hint: self._send("hint", hint))
        threading.Thread(target=self._listen, daemon=True).start()
        while line := self._lines.get():
            self._busy = True
            kind, value = self._answer(json.loads(line))
            files = self._tracker.news()
            self._busy = False
            self._send(kind, value, files=files)
        self._close()

    def _answer(self, call: dict[str, Any]) -> tuple[str, object]:
        if call["timeout"]:  # the log of a side that hangs should say where
            faulthandler.dump_traceback_later(call["timeout"])
        try:
            return "result", to_json(getattr(self._calls, call["call"])(**call["arguments"]))
        except Refusal as refusal:
            return "refusal", str(refusal)
        except BaseException as error:  # libraries call sys.exit, too
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                return "full", None
            with contextlib.suppress(OSError):
                print_traceback(error)
            return "exception", f"{type(error).__name__}: {error}"
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _send(self, kind: str, value: object, **more: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # the command is gone, and `_listen` knows
            self._replies.write(
                json.dumps({"bisect": kind, "value": to_json(value), **more}).encode() + b"\n"
            )
            self._replies.flush()

    def _listen(self) -> None:
        """The pipe closes when the command stops us or dies, even while a call is still running."""
        for line in self._incoming:
            if line.endswith(b"\n"):
                self._lines.put(line)
        self._lines.put(b"")
        if self._busy:
            threading.Thread(target=self._close, daemon=True).start()
        time.sleep(CLOSE_SECONDS)
        _exit()

    def _close(self) -> NoReturn:
        try:
            if hasattr(self._calls, "engine"):
                self._calls.engine.close()
        finally:
            _exit()


def _exit() -> NoReturn:
    """At once, and with our children: a large library takes a second to unload, or never does."""
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
