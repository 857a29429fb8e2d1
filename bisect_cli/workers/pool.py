"""Owns a run's processes and temporary files, and ends them all however the run ends."""

from __future__ import annotations

import shutil
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import FrameType

from bisect_cli.case.types import Side
from bisect_cli.progress import Progress, silent
from bisect_cli.workers.cache import RunFolder
from bisect_cli.workers.launch import digest
from bisect_cli.workers.runner import Runner
from bisect_cli.workers.store import Store, size_limit
from bisect_cli.workers.worker import Shared, Worker
from bisect_hooks.core.settings import Settings

MAX_ALIVE = 3  # A, B and a referee; a search's earlier trials make way


class Pool:
    def __init__(self, cache: bool = True, timeout: float | None = None, progress: Progress = silent) -> None:
        size_limit()  # a wrong limit is refused now, and not after the work is done
        self._folder = RunFolder()
        self._store = Store(self._folder) if cache and self._folder.in_cache else None
        self._shared = Shared(
            self._folder, self._store, timeout, progress, lambda: self._closing, self._make_room
        )
        self._workers: dict[str, Worker] = {}
        self._runners: dict[tuple[str, str], Runner] = {}
        self._closing = False
        self._exit = ExitStack()

    def __enter__(self) -> Pool:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)
            self._exit.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing = True
        with self._exit as steps:  # last first, and all of them even after a second Ctrl-C
            if self._store:
                steps.callback(self._store.trim)
            steps.callback(self._folder.remove)
            for worker in list(self._workers.values()):
                steps.callback(worker.stop)

    def runner(self, side: Side) -> Runner:
        if side.trace is not None:
            raise ValueError("a recorded trace has nothing to run")
        settings = side.host or side.settings
        key = digest(dict(settings))
        worker = self._workers.setdefault(key, Worker(settings, self._shared))
        return self._runners.setdefault((side.name, digest(key, dict(side.settings))), Runner(side, worker))

    def interpreter_for(self, settings: Settings) -> tuple[str, dict[str, str]]:
        """The interpreter and the variables that a side with these settings would run under."""
        worker = Worker(settings, self._shared)
        return worker.launch.python, worker.environment()

    def keep_only(self, sides: Sequence[Side]) -> None:
        """Ends every other process, those of earlier comparisons too, so that their devices are free."""
        kept = {digest(dict(side.host or side.settings)) for side in sides}
        for key, worker in list(self._workers.items()):
            if key not in kept:
                with worker.lock:
                    worker.stop()

    def change_models(self, changes: Mapping[str, str]) -> None:
        """From old to new. Each process goes on with the new model, which saves importing its libraries again."""
        for key, worker in list(self._workers.items()):
            old = str(worker.settings.get("model"))
            if changes.get(old, old) == old:
                continue
            with worker.lock:
                worker.change_model(changes[old])
            del self._workers[key]
            new_key = digest(dict(worker.settings))
            if replaced := self._workers.get(new_key):
                replaced.stop()
            self._workers[new_key] = worker
            self._runners.clear()

    def scratch(self) -> Path:
        """A new empty folder, removed with the pool."""
        return self._folder.new()

    @property
    def keeps_results(self) -> bool:
        return self._store is not None

    def drop_traces(self) -> None:
        """Between comparisons, or a long search fills the disk. The store keeps its own links to them."""
        for manifest in self._folder.path.glob("*/manifest.json"):
            shutil.rmtree(manifest.parent, ignore_errors=True)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """Only the main thread hears Ctrl-C, and it may be about to wait for others that wait for a side."""
        self._closing = True
        raise KeyboardInterrupt

    def _make_room(self) -> None:
        alive = sorted((w for w in list(self._workers.values()) if w.alive), key=lambda w: w.last_used)
        for worker in alive[: max(len(alive) + 1 - MAX_ALIVE, 0)]:
            if worker.lock.acquire(blocking=False):
                try:
                    worker.stop()
                finally:
                    worker.lock.release()
