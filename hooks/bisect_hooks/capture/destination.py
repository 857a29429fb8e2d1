"""Puts a new trace in its place all at once, and never in place of anything but a trace."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.manifest import FORMAT, UNWATCHED_FOLDER
from bisect_hooks.core.trace import MAX_MANIFEST_BYTES

_MANIFEST = re.compile(r"manifest(-\d+)?\.json")
_OTHERS = re.compile(r"rank-\d+-part-\d+\.safetensors|manifest(-\d+)?\.partial|\.DS_Store|Thumbs\.db")


@contextlib.contextmanager
def new_trace(out: Path) -> Iterator[Path]:
    """Yields a folder to write in. It becomes `out` if the block ends well."""
    check_free(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        beside = tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent)
    except OSError as error:
        raise Refusal(f"{out} cannot be written ({error.strerror}). Choose another place.") from None
    with beside:
        yield Path(beside.name) / "new"
        put_in_place(out, Path(beside.name))


def put_in_place(out: Path, beside: Path) -> None:
    """Moves `beside`/new. A folder cannot be renamed over another, so the old one steps aside until then."""
    check_free(out)
    old = beside / "old"
    try:
        if out.exists():
            os.replace(out, old)
        os.replace(beside / "new", out)
    finally:
        if old.exists() and not out.exists():
            os.replace(old, out)


def check_free(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise Refusal(f"{out} exists and is not a trace, so it is left alone. Choose another name.")
    if other := _foreign(out):
        raise Refusal(
            f"{out} holds {other.relative_to(out)}, which is not a trace's, so it is left alone. "
            "Choose another name."
        )


def _foreign(folder: Path) -> Path | None:
    """A file in it that no recording wrote."""
    for path in sorted(folder.iterdir()):
        if path.name == UNWATCHED_FOLDER and path.is_dir() and not path.is_symlink():
            if other := _foreign(path):
                return other
        elif not path.is_file() or not (_OTHERS.fullmatch(path.name) or _is_our_manifest(path)):
            return path
    return None


def _is_our_manifest(path: Path) -> bool:
    """Many programs call a file manifest.json."""
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        if _MANIFEST.fullmatch(path.name) and path.stat().st_size <= MAX_MANIFEST_BYTES:
            return json.loads(path.read_bytes()).get("format") == FORMAT
    return False
