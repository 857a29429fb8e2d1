"""Puts a new trace in its place all at once, and never in place of anything but a trace."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bisect_hooks.core.errors import Refusal

_OURS = re.compile(r"manifest(-\d+)?\.json|rank-\d+-part-\d+\.safetensors|\.DS_Store")


@contextlib.contextmanager
def new_trace(out: Path) -> Iterator[Path]:
    """Yields a folder to write in. It becomes `out` if the block ends well."""
    _check_free(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        beside = tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent)
    except OSError as error:
        raise Refusal(f"{out} cannot be written ({error.strerror}). Choose another place.") from None
    with beside:
        new, old = Path(beside.name) / "new", Path(beside.name) / "old"
        yield new
        _check_free(out)
        try:  # a folder cannot be renamed over another
            if out.exists():
                os.replace(out, old)
            os.replace(new, out)
        finally:
            if old.exists() and not out.exists():
                os.replace(old, out)


def _check_free(out: Path) -> None:
    if out.exists() and not (out.is_dir() and all(_OURS.fullmatch(path.name) for path in out.iterdir())):
        raise Refusal(f"{out} exists and is not a trace, so it is left alone. Choose another name.")
