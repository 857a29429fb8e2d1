"""Answers that sides have given before, kept for as long as everything that made them is unchanged.

That means the settings and requests; the model's files and any path that a setting names; the machine, the
working folder, the interpreter and its packages; the environment, but for what only describes a terminal or a
CI job; and every file that the side imported, opened from Python or, on Linux, mapped. Nothing is kept for a
side with a URL among its settings, or for one of several ranks.

An entry is a folder, put in place by one rename. Runs never read a trace where it is stored: they link its
files into a folder of their own, so eviction and `clear` take nothing from a run that is still going.
"""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_cli.cache_root import COMPILED, RESULTS, cache_root
from bisect_cli.case.variables import gigabytes
from bisect_cli.workers.cache import RunFolder, discard, size_of
from bisect_hooks.core.stamps import UNKNOWN, stamp

DEFAULT_GB = 10.0
_INDEX = "entry.z"


@dataclass(frozen=True)
class Stored:
    """Wrapped, since None is an answer too."""

    value: Any


class Store:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._root = cache_root()
        self._grown = False

    def get(self, key: str, into: Path | None = None) -> Stored | None:
        """The entry, with its files linked `into` a folder. None if it is missing, stale or damaged."""
        place = self._root / RESULTS / key
        try:
            index = json.loads(zlib.decompress((place / _INDEX).read_bytes()))
            if any(stamp(path) != then for path, then in index["stamps"].items()):
                return None
            for name, checksum in index["files"].items():
                if into is None or Path(name).name != name:
                    return None
                if _checksum(_link(place / name, into)) != checksum:
                    return None
            os.utime(place)
            return Stored(index["value"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError, zlib.error):
            return None

    def put(self, key: str, value: object, stamps: Mapping[str, str], folder: Path | None = None) -> None:
        """Does nothing if it cannot: the run has its answer either way."""
        files = sorted(folder.iterdir()) if folder else []
        if UNKNOWN in stamps.values() or sum(map(size_of, files)) > size_limit():
            return
        place, draft = self._root / RESULTS / key, self._run.path / f"draft-{os.urandom(8).hex()}"
        with suppress(OSError):
            draft.mkdir()
            checksums = {file.name: _checksum(_link(file, draft)) for file in files}
            index = {"value": value, "stamps": dict(stamps), "files": checksums}
            (draft / _INDEX).write_bytes(zlib.compress(json.dumps(index).encode(), 1))
            place.parent.mkdir(exist_ok=True, mode=0o700)  # traces hold the user's prompts
            discard(place)
            draft.rename(place)
            self._grown = True
        shutil.rmtree(draft, ignore_errors=True)

    def trim(self) -> None:
        """Remove the least recently used results and compiled programs, until the rest fit the limit."""
        if not self._grown:
            return
        entries = []
        for path in (*(self._root / RESULTS).glob("*"), *(self._root / COMPILED).glob("*")):
            with suppress(OSError):
                status = path.stat()
                # Listing a folder, as we do here, sets its access time.
                used = status.st_mtime if path.is_dir() else max(status.st_mtime, status.st_atime)
                entries.append((used, size_of(path), path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > size_limit():
                discard(path)


def size_limit() -> float:
    given = gigabytes("BISECT_CLI_CACHE_GB")
    return (DEFAULT_GB if given is None else given) * 1e9


def _link(file: Path, folder: Path) -> Path:
    try:
        os.link(file, folder / file.name)
    except OSError:  # a file system without hard links
        shutil.copyfile(file, folder / file.name)
    return folder / file.name


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
