"""A run against the reference may take hours. It keeps a journal, from which the same run goes on if interrupted."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bisect_cli.cache_root import RESULTS, cache_root
from bisect_cli.case.types import Case
from bisect_cli.progress import Progress
from bisect_cli.recording.sources import Sources
from bisect_cli.version import __version__
from bisect_cli.workers.cache import discard, needing_space
from bisect_cli.workers.launch import digest
from bisect_cli.workers.store import size_limit
from bisect_hooks.core.journal import Journal, keeping

SHARE_OF_CACHE = 0.5  # the rest is for A's trace, which must not push the journal out


@contextmanager
def resumable(
    sources: Sources, case: Case, progress: Progress, other_copies: Sequence[str]
) -> Iterator[None]:
    """The journal is deleted once the block has run to its end.

    It notices by itself when this host's checkpoint changes. `other_copies` are the stamps of other ranks' copies.
    """
    if not (case.a.is_reference and sources.pool.keeps_results):
        yield
        return
    run = digest(__version__, case.a.settings, case.b.settings, case.b.trace, case.prompts, other_copies)
    folder = cache_root() / RESULTS / f"journal-{run}"
    if folder.is_dir():
        progress("Going on from an interrupted run", None)
    with needing_space():
        folder.parent.mkdir(exist_ok=True, mode=0o700)
        folder.mkdir(exist_ok=True)
    sources.journal = Journal(
        str(folder / "journal.sqlite"), int(min(SHARE_OF_CACHE * size_limit(), sys.maxsize))
    )
    with keeping(sources.journal):
        yield
    discard(folder)
