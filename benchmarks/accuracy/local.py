"""A pool that runs the real engines in this process, since a worker's imports cost more than a tiny trial."""

from __future__ import annotations

import functools
import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisect_cli.case.types import Side
from bisect_cli.errors import NoVerdict
from bisect_cli.progress import silent
from bisect_cli.workers.adapters import with_base
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.audit import load_audited
from bisect_hooks.core.engine import Composite, Engine, Written
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.processed import Processed
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Tokens, Weight
from bisect_hooks.core.updates import fetch_weights

LOCAL_ENGINES = ("jax", "torch", "reference", "python", "mlx", "onnx", "openvino")
NEED_A_PROCESS = ("requires", "python", "env.", "tensor_parallel")
LARGE_BYTES = 1 << 24


@functools.lru_cache(maxsize=128)
def _load_small(settings: str) -> Engine:
    parsed = json.loads(settings)
    module = importlib.import_module(f"bisect_hooks.engines.{parsed['engine']}.engine")
    return load_audited(module.load, parsed)


_load_large = functools.lru_cache(maxsize=3)(_load_small.__wrapped__)


class LocalPool(Pool):
    """Any side that needs a process of its own gets a real worker."""

    def __init__(self) -> None:
        super().__init__()
        self.tamper: Callable[[Engine], Engine] | None = None
        self.no_verdict: type[Exception] = Refusal  # from a worker, any exception becomes one
        self.watched: dict[str, Trace] = {}  # by side: this trial's first watched trace
        self.kept: dict[tuple[str, str], Path] = {}  # traces of the trusted sides, which many trials share
        self._trial: dict[str, Any] = {}
        self._trial_folder = self.scratch()

    def begin(self, tamper: Callable[[Engine], Engine] | None) -> None:
        self.tamper, self.watched, self._trial = tamper, {}, {}
        shutil.rmtree(self._trial_folder, ignore_errors=True)
        self._trial_folder = self.scratch()

    def runner(self, side: Side) -> Any:
        if side.name not in self._trial or self._trial[side.name].side != side:
            settings = side.settings
            local = settings["engine"] in LOCAL_ENGINES and not any(
                k.startswith(NEED_A_PROCESS) for k in settings
            )
            self._trial[side.name] = _Noting(
                _Local(side, self) if local else super().runner(side), self.watched
            )
        return self._trial[side.name]

    def drop_traces(self) -> None:
        super().drop_traces()
        self.kept.clear()

    def folder_for(self, side: Side) -> Path:
        return (
            Path(tempfile.mkdtemp(dir=self._trial_folder))
            if side.name in ("b", "referee")
            else self.scratch()
        )


class _Noting:
    """Keeps what the judge saw, for the baselines."""

    def __init__(self, runner: Any, watched: dict[str, Trace]) -> None:
        self._runner, self._watched = runner, watched

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def record(self, job: Job, fresh: bool = False) -> Trace:
        trace = self._runner.record(job, fresh)
        if not job.watch.blind:
            self._watched.setdefault(self._runner.side.name, trace)
        return trace


class _Local:
    """A Runner without a worker."""

    def __init__(self, side: Side, pool: LocalPool) -> None:
        settings = with_base(side.settings, silent)
        self.side, self.model, self._pool = side, Path(settings["model"]), pool
        self._key = json.dumps(settings, sort_keys=True)

    @functools.cached_property
    def _engine(self) -> Engine:
        large = sum(file.stat().st_size for file in self.model.glob("*.safetensors")) > LARGE_BYTES
        try:
            engine = (_load_large if large else _load_small)(self._key)
        except self._pool.no_verdict as refusal:
            raise NoVerdict(str(refusal), refused=True) from refusal
        return self._pool.tamper(engine) if self._pool.tamper and self.side.name == "b" else engine

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def describe(self) -> Description:
        return self._engine.describe()

    def encode(self, prompts: Sequence[Written]) -> list[Tokens]:
        try:
            return [self._engine.encode(prompt) for prompt in prompts]
        except Refusal as refusal:
            raise NoVerdict(str(refusal), refused=True) from None

    def process(self, prompt: Composite, changes: dict[str, Any], whole: bool) -> Processed | None:
        try:
            return self._engine.process(prompt, changes)
        except Refusal as refusal:
            raise NoVerdict(str(refusal), refused=True) from None

    def pieces(self, ids: Sequence[int]) -> list[str] | None:
        tokenizer = self._engine.tokenizer()
        return None if tokenizer is None else list(tokenizer.pieces(ids))

    def weights(self, layer: int | None, names: Sequence[str]) -> dict[str, Weight]:
        return fetch_weights(self._engine, layer, names)

    def record(self, job: Job, fresh: bool = False) -> Trace:
        key, shared = (self._key, repr(job)), self.side.name not in ("b", "referee") and not fresh
        if shared and key in self._pool.kept:
            return self._own_copy(self._pool.kept[key])
        folder = self._pool.folder_for(self.side)
        try:
            record(self._engine, replace(job, settings=dict(self.side.settings)), folder)
        except self._pool.no_verdict as refusal:
            raise NoVerdict(str(refusal), refused=True) from refusal
        if shared:
            self._pool.kept[key] = folder
        return self._own_copy(folder) if shared else Trace(folder)

    def _own_copy(self, folder: Path) -> Trace:
        """The caller may delete it."""
        return Trace(shutil.copytree(folder, self._pool.scratch(), copy_function=os.link, dirs_exist_ok=True))
