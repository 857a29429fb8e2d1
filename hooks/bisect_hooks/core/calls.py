"""What the command can ask of a side's process. `worker` carries the calls and their replies."""

from __future__ import annotations

import gc
import importlib
import importlib.util
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np

from bisect_hooks.core.audit import load_audited
from bisect_hooks.core.engine import Composite, Engine
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.tensorfile import write_tensors
from bisect_hooks.core.updates import fetch_weights
from bisect_hooks.core.wire import from_json
from bisect_hooks.engines import engine_info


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
        """Calls a method that only some engines have, such as one that shows no tensors."""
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
