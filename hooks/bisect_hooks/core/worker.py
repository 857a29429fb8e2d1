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
import gc
import importlib
import importlib.util
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NoReturn, cast

import numpy as np

from bisect_hooks.core.audit import load_audited
from bisect_hooks.core.engine import Composite, Engine
from bisect_hooks.core.errors import Refusal, crash_listeners
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.stamps import FileTracker
from bisect_hooks.core.tensorfile import write_tensors
from bisect_hooks.core.updates import fetch_weights
from bisect_hooks.core.wire import from_json, to_json
from bisect_hooks.engines import engine_info

CLOSE_SECONDS = 5.0  # what `Engine.close` may take


class Calls:
    """Each public method is a call."""

    engine: Engine

    def __init__(self) -> None:
        self._guests: dict[str, Calls] = {}

    def as_guest(self, settings: dict[str, Any], call: str, arguments: dict[str, Any]) -> object:
        """A call to a second engine in this process, which is loaded when it is first needed."""
        key = json.dumps(settings, sort_keys=True)
        if key not in self._guests:
            guest = Calls()
            guest.load(settings)
            self._guests = {key: guest}
        return getattr(self._guests[key], call)(**arguments)

    def load(self, settings: dict[str, Any]) -> None:
        info = engine_info(settings["engine"])
        if missing := [module for module in info.modules if not _importable(module)]:
            raise Refusal(
                f"The {info.name} engine needs {' and '.join(missing)}, which {sys.executable} lacks. "
                f"To get it: {info.install}"
            )
        module = _import_for_good(f"bisect_hooks.engines.{settings['engine']}.engine")
        self.engine = load_audited(module.load, settings)

    def load_another(self, settings: dict[str, Any]) -> None:
        """In the place of the engine that is loaded, with the libraries still imported."""
        self._guests = {}
        if hasattr(self, "engine"):
            vars(self).pop("engine").close()
        gc.collect()
        self.load(settings)

    def describe(self) -> object:
        return {"description": self.engine.describe(), "ranks": self.engine.ranks}

    def encode(self, prompts: list[Any]) -> object:
        return [self.engine.encode(prompt) for prompt in prompts]

    def process(self, prompt: Composite, changes: dict[str, Any], file: str | None) -> object:
        made = self.engine.process(prompt, changes)
        if made and file:
            with open(file, "wb") as opened:
                np.savez(opened, **cast(Any, made.arrays))
        return made and replace(made, arrays={})

    def pieces(self, ids: list[int]) -> object:
        tokenizer = self.engine.tokenizer()
        return None if tokenizer is None else list(tokenizer.pieces(ids))

    def question(self, name: str, arguments: dict[str, Any]) -> object:
        """For an engine that shows no tensors."""
        return getattr(self.engine, name)(**arguments)

    def exchange(self, word: str) -> object:
        return self.engine.exchange(word)

    def record(self, job: dict[str, Any], folder: str) -> None:
        record(self.engine, from_json(Job, job), Path(folder))

    def weights(self, layer: int | None, names: list[str], file: str) -> object:
        weights = fetch_weights(self.engine, layer, names)
        write_tensors(Path(file), {name: np.asarray(weight.values) for name, weight in weights.items()}, {})
        return {name: replace(weight, values=np.empty(0)) for name, weight in weights.items()}


def _import_for_good(name: str) -> ModuleType:
    """A large library makes a million objects that never die. Searching them for garbage takes a second or two."""
    if name in sys.modules:
        return sys.modules[name]
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # the parent of a dotted name
        return False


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
                traceback.print_exc()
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
