"""The two sides as sources of traces: a live engine or a recording, each in its turn when they cannot share."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisect_cli.case.paths import is_network_path
from bisect_cli.case.secrets import redact, redact_loaded
from bisect_cli.case.types import Prompt, Side
from bisect_cli.errors import NoVerdict
from bisect_cli.judge.weights import compare_fingerprints
from bisect_cli.recording.adapted import AdaptedCheckpoint
from bisect_cli.workers.models import resolve
from bisect_cli.workers.pool import Pool
from bisect_cli.workers.runner import Runner
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.journal import Journal
from bisect_hooks.core.model_files import read_model_files
from bisect_hooks.core.names import label
from bisect_hooks.core.recording import Job
from bisect_hooks.core.renaming import Renaming
from bisect_hooks.core.settings import family
from bisect_hooks.core.sketch import fingerprint
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, ModelFiles, Weight
from bisect_hooks.core.updates import UPDATE
from bisect_hooks.decoder.checkpoint import Checkpoint


class Sources:
    """Every source of one comparison. With `in_turn`, only one of them has a process at a time."""

    def __init__(self, pool: Pool, in_turn: bool = False) -> None:
        self.pool, self.in_turn = pool, in_turn
        self.journal: Journal | None = None  # where the reference is side A
        self.renamings: dict[str, Renaming] = {}  # by a trace's path, for a worker that is told to read it

    def add(self, side: Side, fresh: bool = False) -> Source:
        return Source(side, self, fresh)

    def make_way(self, source: Source | None = None) -> None:
        if self.in_turn:
            self.pool.keep_only([source.side] if source else [])


class Source:
    def __init__(self, side: Side, sources: Sources, fresh: bool) -> None:
        self.side, self._sources, self._fresh = side, sources, fresh
        self.recording = Trace(side.trace) if side.trace else None
        self._fetched: dict[tuple[int, str], Weight | None] = {}
        self._updates: tuple[int | None, dict[str, Weight | None]] = None, {}  # of the layer last asked for
        self.renaming = Renaming()

    @property
    def live(self) -> bool:
        return self.recording is None

    @property
    def runner(self) -> Runner:
        self._sources.make_way(self)
        return self._sources.pool.runner(self.side)

    @property
    def settings(self) -> Mapping[str, Any]:
        """To show and compare. A recording's are a stranger's, and are never obeyed."""
        return redact(self.recording.manifest.settings if self.recording else self.side.settings)

    @functools.cached_property
    def description(self) -> Description:
        if self.recording is None:
            return self.runner.describe()
        description, settings = self.recording.manifest.description, self.recording.manifest.settings
        return replace(description, settings=redact_loaded(description.settings, settings))

    @functools.cached_property
    def folder(self) -> Path | None:
        """The side's model, if it is a folder on this machine, with the config that the side ran."""
        if self.description.updates and not self.live:
            return None  # it lacks the adapter, which only a running side can show
        return None if self.folder_has_changed else self._named_folder

    @property
    def folder_has_changed(self) -> bool:
        """The folder that a recording names now has another config."""
        then, now = self.description.files, self._files_now
        return then is not None and now is not None and then.config != now.config

    @property
    def files_are_untouched(self) -> bool:
        """Nothing has written to a recording's config or weights since. Of a copy, that is not known."""
        then, now = self.description.files, self._files_now
        return (
            then is not None and now is not None and (then.config, then.weights) == (now.config, now.weights)
        )

    @functools.cached_property
    def _files_now(self) -> ModelFiles | None:
        with suppress(Refusal):
            return read_model_files(self._named_folder) if self._named_folder and not self.live else None
        return None

    @functools.cached_property
    def _named_folder(self) -> Path | None:
        with suppress(NoVerdict):
            model = self.runner.model if self.live else _local(self.settings.get("model"))
            return model if model and model.is_dir() else None
        return None

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The side's model, if it is a checkpoint on this machine that the decoder can read."""
        if self.folder is None:
            return None
        try:
            checkpoint = Checkpoint(self.folder, family(self.settings, "config."), self.side.is_reference)
            for layer in (None, 0, len(checkpoint.spec.layers) - 1):
                checkpoint.weights(layer)
            if self.description.updates:
                return AdaptedCheckpoint(checkpoint, self.description, self.updates)
            return None if self._has_other_weights(checkpoint) else checkpoint
        except Refusal:
            return None

    def _has_other_weights(self, checkpoint: Checkpoint) -> bool:
        """The files were written to or copied since A was recorded, and now hold other weights than it ran."""
        if self.recording is None or self.side.name != "a":
            return False
        if self.description.files is None or self.files_are_untouched:
            return False
        ran = self.recording.manifest.weights
        for layer in (None, *range(len(checkpoint.spec.layers))):
            for name, weight in checkpoint.weights(layer).items():
                then = ran.get(label(layer, name))
                if then and compare_fingerprints(fingerprint(weight), then).failing:
                    return True
            checkpoint.release()
        return False

    def record(self, job: Job, fresh: bool = False) -> Trace:
        if self.recording:
            return self.recording
        if job.swap:
            theirs = self._sources.renamings.get(job.swap, Renaming())
            job = replace(job, swap_names=theirs, own_names=self.renaming)
        if self.side.is_reference:
            job = replace(job, journal=self._sources.journal)
        return self._renamed(self.runner.record(job, fresh or self._fresh))

    def rename(self, renaming: Renaming, trace: Trace) -> None:
        """From now on its weights and traces go by the referee's names, beginning with `trace`."""
        self.renaming = renaming
        self._renamed(trace)

    def _renamed(self, trace: Trace) -> Trace:
        self._sources.renamings[str(trace.path)] = self.renaming
        return trace.rename(self.renaming)

    def scratch(self) -> Path:
        return self._sources.pool.scratch()

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """For files too large to leave until the pool ends."""
        folder = self.scratch()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def weights(self, layer: int | None, names: Sequence[str]) -> dict[str, Weight]:
        own = {self.renaming.own_weight(layer, name): name for name in names}
        return {own[name]: weight for name, weight in self._own_weights(layer, list(own)).items()}

    def updates(self, layer: int | None, names: Sequence[str]) -> dict[str, Weight]:
        """What the side's adapter adds to those of these weights that it changes."""
        if not self.description.updates:
            return {}
        known = self._updates[1] if self._updates[0] == layer else {}
        own = {self.renaming.own_weight(layer, name) + UPDATE: name for name in names if name not in known}
        found = self._own_weights(layer, list(own))
        self._updates = layer, known | {name: found.get(key) for key, name in own.items()}
        return {name: update for name in names if (update := self._updates[1][name])}

    def _own_weights(self, layer: int | None, names: Sequence[str]) -> dict[str, Weight]:
        if not self.live or not names:
            return {}
        if layer is None or not self._sources.in_turn or self.description.spec is None:
            return self.runner.weights(layer, names)
        # Each turn loads a model anew, and later layers will mostly need the same names. They wait on disk.
        for later in range(layer, max(len(self.description.spec.layers), layer + 1)):
            if missing := [name for name in names if (later, name) not in self._fetched]:
                found = self.runner.weights(later, missing)
                self._fetched |= {(later, name): found.get(name) for name in missing}
        return {name: weight for name in names if (weight := self._fetched[layer, name])}


def for_prompts(side: Side, prompts: Sequence[Prompt], traces: Sequence[Trace]) -> Side:
    """With an image or a sound, transformers has to load the whole model, and not its language model alone."""
    recorded = (media for trace in traces for request in trace.manifest.requests for media in request.media)
    has_media = any(prompt.media for prompt in prompts) or any(recorded)
    if not has_media or side.settings.get("engine") not in ("torch", "reference"):
        return side
    return replace(side, settings={"model_class": "architectures", **side.settings})


def _local(model: object) -> Path | None:
    if not isinstance(model, str) or not model.isprintable() or is_network_path(model):
        return None
    return resolve(model, download=False)
