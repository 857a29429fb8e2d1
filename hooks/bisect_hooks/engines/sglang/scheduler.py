"""Runs in each of SGLang's scheduler processes, beside its own loop, and answers the engine down a pipe.

A call is `(method, arguments)`. A reply is `(kind, value)`, of the kind `rows`, `result` or `error`,
or `failure` when the scheduler has stopped.
"""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.engines.batched.rank import Rank
from bisect_hooks.engines.sglang.runner import SglangRunner


def run_scheduler(lines: Sequence[Connection], *args: Any, **kwargs: Any) -> None:
    """SGLang answers a scheduler's failure by killing the process that started it. So we tell the cause instead."""
    build, run_loop = Scheduler.__init__, Scheduler.run_event_loop

    def tell(error: Exception) -> None:
        traceback.print_exc()
        lines[0].send(("failure", f"{type(error).__name__}: {first_line(error)}"))

    def build_or_tell(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        try:
            build(scheduler, *args, **kwargs)
        except Exception as error:
            tell(error)
            os._exit(1)

    def run_followed(scheduler: Any) -> None:
        try:
            _Listener(scheduler.tp_worker, lines).start()
            run_loop(scheduler)
        except Exception as error:
            tell(error)
            threading.Event().wait()  # until the engine closes: a watchdog would kill it if this process ended

    Scheduler.__init__, Scheduler.run_event_loop = build_or_tell, run_followed
    run_scheduler_process(*args, **kwargs)


class _Listener(threading.Thread):
    def __init__(self, worker: Any, lines: Sequence[Connection]) -> None:
        super().__init__(daemon=True)
        runner = SglangRunner(worker.model_runner)
        self._rank, self._line = Rank(runner), lines[runner.rank]
        # The scheduler may run one more pass after a request has been answered. No call comes in the middle of it.
        self._lock = threading.Lock()
        self._generate: Callable[..., Any] = worker.forward_batch_generation
        worker.forward_batch_generation = self._pass

    def run(self) -> None:
        with suppress(EOFError, OSError):  # the engine is gone
            while True:
                method, arguments = self._line.recv()
                with self._lock:
                    self._line.send(self._answer(method, arguments))

    def _answer(self, method: str, arguments: Sequence[Any]) -> tuple[str, Any]:
        try:
            return "result", getattr(self._rank, method)(*arguments)
        except Refusal as refusal:
            return "error", refusal
        except Exception as error:  # for the engine to raise
            traceback.print_exc()
            return "error", RuntimeError(f"{type(error).__name__}: {error}")

    def _pass(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            result = self._generate(*args, **kwargs)
            if offered := self._rank.drain():
                self._line.send(("rows", offered))
        return result
