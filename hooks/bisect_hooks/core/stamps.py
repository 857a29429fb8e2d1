"""Which files a process has used, and stamps that tell whether they have changed since."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import re
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

ABSENT = "absent"
UNKNOWN = "unknown"  # equals no real stamp, so nothing that rests on it is reused
_VOLATILE = re.compile(r"/(proc|sys|dev(?!/shm/))(/|$)")
_IMPORTABLE = (".py", ".so", ".pyd", ".pth", ".dist-info", ".egg-info", ".egg-link")


def stamp(path: str) -> str:
    """Changes when a file does, or when a folder gains or loses something that Python could import."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            names = sorted(
                name
                for name in os.listdir(path)
                if name.endswith(_IMPORTABLE) or os.path.exists(os.path.join(path, name, "__init__.py"))
            )
            return hashlib.sha256(os.fsencode("/".join(names))).hexdigest()[:16]
    except (OSError, ValueError):
        return ABSENT
    # The change time cannot be set back, as `cp -p` and archives do with the modification time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


class FileTracker:
    """Stamps each file as it is opened, so that an edit made while the model runs is noticed too."""

    def __init__(self, ignored: Sequence[str] = ()) -> None:
        self._started = time.time()
        self._ignored = tuple(os.path.join(folder, "") for folder in ignored)
        self._seen: set[str] = set()
        self._new: dict[str, str] = {}
        for folder in sys.path:
            self._note(os.path.abspath(folder))
        sys.addaudithook(self._audit)

    def news(self) -> dict[str, str]:
        """The stamps of the files that were first used since the last call."""
        for path in {*_module_files(), *_mapped_files(), *sys.path, sys.executable}:
            if isinstance(path, str) and path not in self._seen:
                self._note(os.path.abspath(path), late=True)
        news, self._new = self._new, {}
        return news

    def _note(self, path: str, late: bool = False) -> None:
        if path in self._seen or path.startswith(self._ignored) or _VOLATILE.match(path):
            return
        self._seen.add(path)
        self._new[path] = UNKNOWN if late and self._changed_lately(path) else stamp(path)

    def _changed_lately(self, path: str) -> bool:
        return os.path.isfile(path) and self._started < os.stat(path).st_ctime <= time.time()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename"):
            return
        with contextlib.suppress(TypeError, ValueError, OSError):  # a descriptor, or no valid path
            named = arguments[1] if event == "os.rename" else arguments[0]  # of a rename, the new name
            path = os.path.abspath(os.fsdecode(named))
            if event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT):
                self._seen.add(path)  # what the process wrote itself is no input
            elif path.endswith(".pyc") and "__pycache__" in path:
                self._note(importlib.util.source_from_cache(path))
            else:
                self._note(path)


def _module_files() -> Iterator[Any]:
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError):
            # Not getattr: lazy modules answer it by importing.
            yield object.__getattribute__(module, "__dict__").get("__file__")


def _mapped_files() -> Iterator[str]:
    """Shared libraries and weights that native code opened. Only Linux lists them."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            fields = os.fsdecode(line.rstrip(b"\n")).split(None, 5)
            if len(fields) == 6 and fields[5].startswith("/") and not fields[1].startswith("rw-s"):
                yield fields[5].removesuffix(" (deleted)")
