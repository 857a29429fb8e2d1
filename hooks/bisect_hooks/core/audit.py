"""Nothing that a side was given is dropped in silence.

Every engine is loaded through `load_audited`. It sees which settings the engine reads, and reads the checkpoint's
folder itself. Whatever the engine neither uses nor refuses becomes a note in its description, so an engine has
nothing to remember.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.model_files import other_files, read_model_files, tensor_sizes, unrun_stacks
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Request, Tokens, Watch

_OBEYED_AT_LAUNCH = ("engine", "python", "requires", "env")
_MOST_NAMED = 6


def load_audited(load: Callable[[Settings], Engine], settings: Settings) -> Engine:
    return cast(Engine, _Audited(load, settings))


class TrackedSettings(dict[str, Any]):
    """Settings that know which of their values were taken. Asking whether a key is there takes nothing."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(dict.items(settings) if isinstance(settings, dict) else settings)
        self._read: set[str] = set()

    def unread(self) -> list[str]:
        return [key for key in self if key not in self._read]

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def items(self) -> Any:
        self._read.update(self)
        return super().items()

    def __iter__(self) -> Iterator[str]:
        """With an iterator of its own, `dict(settings)` and `**settings` go through `__getitem__` too."""
        return super().__iter__()

    def copy(self) -> TrackedSettings:
        """What is taken from the copy counts as taken here."""
        twin = TrackedSettings(self)
        twin._read = self._read
        return twin

    def pop(self, key: str, *default: Any) -> Any:
        self._read.add(key)
        return super().pop(key, *default)


class _Audited:
    """The engine itself, but for its description."""

    def __init__(self, load: Callable[[Settings], Engine], settings: Settings) -> None:
        self._given, self._tracked = dict(settings), TrackedSettings(settings)
        self._folder = Path(settings["model"]) if "model" in settings else None
        tokenizer = Path(settings["tokenizer"]) if "tokenizer" in settings else None
        # Before loading: an edit made meanwhile must count as a change.
        self._files = read_model_files(self._folder, tokenizer) if self._folder else None
        self._engine = load(self._tracked)
        self._has_run = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        self._has_run = True
        return self._engine.run(requests, watch, tap)

    def describe(self) -> Description:
        own = self._engine.describe()
        files = self._files
        if files is not None:
            names = [origin.name for origin in own.origins.values()]
            files = replace(
                files, unrun=unrun_stacks(self._sizes, names, len(own.spec.layers) if own.spec else 0)
            )
        return replace(own, files=files, notes=(*own.notes, *self._notes(own.engine)))

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        return tensor_sizes(self._folder) if self._folder else {}

    def _notes(self, engine: str) -> Iterator[Note]:
        unread = [key for key in self._tracked.unread() if key.split(".")[0] not in _OBEYED_AT_LAUNCH]
        if unread and self._has_run:  # some settings are first read by a run
            message = f"The {engine} engine never read these settings, so they did nothing: {named(unread)}."
            yield Note("settings", message)
        if self._folder and self._files:
            runs_code = any(key.endswith("trust_remote_code") and on for key, on in self._given.items())
            used = (*self._engine.files_used, *(("*.py",) if runs_code else ()))
            if others := other_files(self._folder, used):
                message = (
                    f"The {engine} engine is not known to use these files of the model: {named(others)}."
                )
                yield Note("files", message)


def named(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
