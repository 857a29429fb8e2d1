"""The tool's folder on disk: what each run borrows of it, and how it is emptied."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bisect_cli.cache_root import COMPILED, RELEASES, RESULTS, RUNS, cache_root
from bisect_cli.errors import NoVerdict


def full_disk() -> NoVerdict:
    return NoVerdict(
        f"The disk that holds {cache_root()} is full. Free some space (`bisect-cli cache --clear` empties that "
        "folder), or set BISECT_CLI_CACHE to a folder on another disk."
    )


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def needing_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_full(error):
            raise full_disk() from None
        raise


class RunFolder:
    """One run's temporary files. The system frees its lock however the run ends, so others can sweep up."""

    def __init__(self) -> None:
        runs = cache_root() / RUNS
        self.path = runs / uuid.uuid4().hex
        self._lock = FileLock(self.path.with_suffix(".lock"), thread_local=False)
        self.in_cache = True
        try:
            with needing_space():
                runs.mkdir(parents=True, exist_ok=True)
                with FileLock(runs / "guard"):
                    _sweep(runs)
                    self._lock.acquire()
                self.path.mkdir(mode=0o700)
        except (OSError, NotImplementedError):  # a read-only home, or no locks: run without the cache
            self.in_cache = False
            self.path = Path(tempfile.mkdtemp(prefix="bisect-cli-"))

    def new(self) -> Path:
        with needing_space():
            return Path(tempfile.mkdtemp(prefix="", dir=self.path))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.release()
        if not self.path.exists():  # Windows keeps files that are still mapped; a later run sweeps them
            with suppress(OSError):
                os.unlink(self._lock.lock_file)


def _sweep(runs: Path) -> bool:
    """Remove what dead runs left, and say whether any run is alive."""
    alive = False
    for name in {path.stem for path in runs.iterdir() if len(path.stem) == 32}:
        try:
            with FileLock(runs / f"{name}.lock", timeout=0):
                shutil.rmtree(runs / name, ignore_errors=True)
            (runs / f"{name}.lock").unlink(missing_ok=True)
        except (Timeout, PermissionError):
            alive = True
    return alive


def size_of(path: Path) -> int:
    total = 0
    for file in path.rglob("*") if path.is_dir() else [path]:
        with suppress(OSError):  # another run may remove it meanwhile
            total += file.stat().st_size if file.is_file() else 0
    return total


def discard(path: Path) -> None:
    """Out of sight at once, and only then piece by piece: nobody finds half of a folder."""
    with suppress(OSError):
        if path.is_dir():
            runs = cache_root() / RUNS
            runs.mkdir(exist_ok=True)
            shutil.rmtree(path.rename(runs / uuid.uuid4().hex), ignore_errors=True)
        else:
            path.unlink()


def usage(*parts: str) -> int:
    """Bytes in these parts of the cache, or in all of it."""
    return sum(size_of(cache_root() / part) for part in parts or (RESULTS, COMPILED, RELEASES, RUNS))


def clear() -> int:
    """Remove all that no live run needs, and return the bytes freed. Other files in the folder are left."""
    root, before = cache_root(), usage()
    if not before:
        return 0
    (root / RUNS).mkdir(exist_ok=True)
    with FileLock(root / RUNS / "guard"):
        alive = _sweep(root / RUNS)
        for part in (RESULTS, COMPILED) if alive else (RESULTS, COMPILED, RELEASES):
            for path in (root / part).glob("*"):
                discard(path)
    return max(before - usage(), 0)
