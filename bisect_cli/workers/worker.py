"""One set of settings and its process, which starts when it is first needed and again after it has ended."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_cli.cache_root import COMPILED, cache_root
from bisect_cli.progress import Progress
from bisect_cli.workers.cache import RunFolder, needing_space
from bisect_cli.workers.launch import Launch, prepare
from bisect_cli.workers.process import Failure, Process
from bisect_cli.workers.releases import overlay
from bisect_cli.workers.store import Store
from bisect_hooks.core.settings import SCRATCH, Settings
from bisect_hooks.engines import engine_info

_LEAVE_A_MARK = {"patch", "compile", "tensor_parallel"}


@dataclass(frozen=True)
class Shared:
    """What a pool gives each of its workers."""

    folder: RunFolder
    store: Store | None
    timeout: float | None
    progress: Progress
    closing: Callable[[], bool]
    make_room: Callable[[], None]  # called before a process starts


class Worker:
    """Hold `lock` for everything but `stop`: sides with equal settings share a worker."""

    def __init__(self, settings: Settings, shared: Shared) -> None:
        self.shared = shared
        self.lock = threading.RLock()
        self.last_used = 0.0
        self.settings = settings
        self._launch: Launch | None = None
        self._process: Process | None = None
        self._loaded = False
        self._changed = False  # the process holds an earlier model, or refused this one
        self._scratch: Path | None = None

    @property
    def launch(self) -> Launch:
        self._launch = self._launch or prepare(self.settings, self.shared.progress)
        return self._launch

    @property
    def alive(self) -> bool:
        return self._process is not None

    @property
    def stamps(self) -> Mapping[str, str]:
        return self._running().stamps

    def environment(self) -> dict[str, str]:
        """The variables that the process starts with. This installs what `requires` names."""
        launch, environment = self.launch, dict(self.launch.environment)
        if not self.shared.folder.in_cache and environment["JAX_COMPILATION_CACHE_DIR"].endswith(COMPILED):
            del environment["JAX_COMPILATION_CACHE_DIR"]
        if requires := launch.settings.get("requires"):
            folder = overlay(requires, launch.python, environment, self.shared.folder, self.shared.progress)
            environment["PYTHONPATH"] = os.pathsep.join(
                filter(None, [str(folder), environment.get("PYTHONPATH")])
            )
        return environment

    def start(self) -> None:
        self.last_used = time.monotonic()
        if self.alive:
            return
        launch, environment = self.launch, self.environment()
        if self.shared.closing():
            raise Failure("was interrupted.")
        self.shared.make_room()
        compiled = environment.get("JAX_COMPILATION_CACHE_DIR") or cache_root() / COMPILED
        ignored = [self.shared.folder.path, Path(compiled).absolute()]
        with needing_space():
            self._scratch = self.shared.folder.new()
            environment[SCRATCH] = str(self._scratch)
            process = Process(launch.python, environment, self.shared.folder.new() / "log", ignored)
        self._process, self._loaded = process, False
        self._changed = False
        process.send("load", {"settings": launch.settings}, self.shared.timeout)

    def call(self, name: str, doing: str, arguments: Mapping[str, Any], report: Callable[[str], None]) -> Any:
        self.start()
        process = self._running()
        try:
            if not self._loaded:
                report("loading the model")
                process.receive("loading the model", self.shared.closing)
                self._loaded = True
            if self._changed:
                report("loading the model")
                process.send("load_another", {"settings": self.launch.settings}, self.shared.timeout)
                process.receive("loading the model", self.shared.closing)
                self._changed = False
            report(doing)
            process.send(name, arguments, self.shared.timeout)
            return process.receive(doing, self.shared.closing)
        except BaseException as error:
            # Only a loaded engine that said no is still in a known state.
            if not (self._loaded and isinstance(error, Failure) and error.refused):
                self.stop()
            raise

    def change_model(self, model: str) -> None:
        """The process is kept if nothing in it can outlast a model, as a patch to a library would."""
        engine = engine_info(self.settings["engine"])
        if not (self._loaded and engine.loads_again) or self.settings.keys() & _LEAVE_A_MARK:
            self.stop()
        self.settings, self._launch, self._changed = {**self.settings, "model": model}, None, True

    def stop(self) -> None:
        if process := self._process:
            process.stop()
            self._process = None
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _running(self) -> Process:
        if (process := self._process) is None:  # the pool was closed from another thread
            raise Failure("was interrupted.")
        return process
