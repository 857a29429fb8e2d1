"""Where the tool's folder on disk is, and small files that are kept in it. `workers.cache` has the rest."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import platformdirs

# Named so that a BISECT_CLI_CACHE which holds other things too cannot lose a folder called "results".
RESULTS, COMPILED, RELEASES, RUNS = "bisect-results", "bisect-compiled", "bisect-releases", "bisect-runs"


def cache_root() -> Path:
    chosen = os.environ.get("BISECT_CLI_CACHE")
    return (
        Path(chosen).expanduser().resolve()
        if chosen
        else platformdirs.user_cache_path("bisect-cli").resolve()
    )


def keep_files(kind: str, files: Mapping[str, bytes]) -> Path:
    """A folder in the cache that holds these files, named by their contents."""
    folder = cache_root() / RESULTS / f"{kind}-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    for name, data in files.items():
        if not (path := folder / name).is_file() or path.read_bytes() != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    os.utime(folder)  # the cache is trimmed by age
    return folder
