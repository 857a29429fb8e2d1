"""A cap on the memory that a stranger's input can make this process ask for."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator

_SIZES = "/proc/self/statm"


@contextlib.contextmanager
def capped(more: int) -> Iterator[None]:
    """Within the block, growing by over `more` bytes is a MemoryError. Only Linux enforces such a limit."""
    if sys.platform != "linux" or not os.path.exists(_SIZES):
        yield
        return
    import resource

    with open(_SIZES, "rb") as file:
        limit = int(file.read().split()[0]) * mmap.PAGESIZE + more
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
