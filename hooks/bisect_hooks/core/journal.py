"""Keeps what was computed from a checkpoint's weights, so that an interrupted run need not read them again.

A result is filed under all that it depends on: the weight's place in a file, that file's stamp, and the other
operand's bytes. So none can be stale, and a run that goes on simply finds the layers that it had finished.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_hooks.core.mapping import place_of

_PAGE = 4096
_open: list[Any] = []  # connections


@dataclass(frozen=True)
class Journal:
    file: str
    most_bytes: int  # once it is this large, further results are not kept


@contextmanager
def keeping(journal: Journal) -> Iterator[None]:
    import sqlite3  # late: some interpreters are built without it

    with ExitStack() as stack:
        with suppress(sqlite3.Error):  # with a full disk or a damaged file, everything is computed
            database = sqlite3.connect(journal.file, isolation_level=None, check_same_thread=False)
            stack.callback(database.close)
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute(f"PRAGMA max_page_count = {max(journal.most_bytes // _PAGE, 1)}")
            database.execute("CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, value BLOB)")
            _open.append(database)
            stack.callback(_open.remove, database)
        yield


def remembered(
    compute: Callable[[], np.ndarray], what: str, weight: np.ndarray, operand: np.ndarray
) -> np.ndarray:
    """`what` names the computation. Nothing is kept of a weight that is not a large view of a file."""
    if not _open or (place := place_of(weight)) is None:
        return compute()
    digest = hashlib.sha256(repr((what, place, operand.shape)).encode())
    digest.update(operand.tobytes())
    database, key = _open[-1], digest.digest()
    with suppress(database.Error, ValueError, EOFError):
        if row := database.execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone():
            return np.load(io.BytesIO(row[0]))
    result, saved = compute(), io.BytesIO()
    np.save(saved, result)
    with suppress(database.Error, OverflowError):
        database.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", (key, saved.getbuffer()))
    return result
