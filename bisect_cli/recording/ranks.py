"""`run` under torchrun. Rank 0 makes the comparison, and the other ranks help with its products.

The ranks talk through side A's workers, which have torch. `bisect_hooks.engines.reference.ranks` says how the work
is divided.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from bisect_cli.case.types import Case
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.recording.plan import planned_sources
from bisect_cli.recording.sources import Source
from bisect_cli.version import __version__
from bisect_cli.workers.cache import needing_space
from bisect_cli.workers.launch import digest
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.products import Matrix, dividing
from bisect_hooks.core.settings import family
from bisect_hooks.core.wire import to_json

_WAITING = "waiting for the other ranks"
_MUST_BE_THE_SAME = {
    "release": "another release of bisect-cli",
    "checkpoint": "another checkpoint",
    "trace": "another trace",
    "options": "other options",
}


class OtherRanks:
    """As rank 0 sees them."""

    def __init__(self, a: Source, stamps: list[str]) -> None:
        self._a, self._file = a, a.scratch() / "rows.npy"
        self.copies = sorted(set(stamps) - {stamps[0]})  # the stamps of the files that only they read

    def multiply(self, rows: np.ndarray, matrix: Matrix) -> np.ndarray:
        with needing_space():
            np.save(self._file, rows)
        self._a.runner.question(
            "multiply_on_ranks", "computing on all ranks", file=str(self._file), matrix=matrix
        )
        return np.load(self._file)

    def finish(self, blamed_layers: Collection[int | None]) -> None:
        """No verdict stands unless every rank is still there, and has the same copy of each layer that is blamed."""
        if differing := self._a.runner.question("finish_ranks", _WAITING, layers=list(blamed_layers)):
            raise NoVerdict(
                f"The checkpoint of rank {differing[0]} has other weights than that of rank 0. "
                "Copy or download it again on both hosts."
            )


@contextmanager
def leading(a: Source, b: Source, case: Case) -> Iterator[OtherRanks]:
    """Within the block the products are divided: those of A's worker, and those of this process."""
    others = OtherRanks(a, _join(a, b, case))
    assert a.folder is not None
    with dividing(a.folder, others.multiply):
        yield others


def help_rank_0(case: Case) -> str | None:
    """The whole command of any other rank. Returns a line that says what it did."""
    if case.options.dry_run:
        return None
    with Pool(case.options.cache, case.options.timeout) as pool:
        _, a, b = planned_sources(pool, case)
        try:
            _join(a, b, case)
        except CaseError as error:
            return _left_to_rank_0(error)
        while True:
            state = a.runner.question("help_rank_0", "waiting for rank 0")
            if state["problem"]:
                return _left_to_rank_0(NoVerdict(state["problem"]))
            if state["finished"]:
                return f"Rank {os.environ['RANK']} did its share of {state['products']:,} products."


def _left_to_rank_0(error: Exception) -> str | None:
    """When a rank fails, torchrun ends the others on its host at once. Rank 0 must have time to say what is wrong."""
    if os.environ.get("GROUP_RANK") == "0":
        return None
    raise error


def _join(a: Source, b: Source, case: Case) -> list[str]:
    """Waits for every rank. Returns the stamps of each one's copy of the checkpoint."""
    assert b.recording is not None
    # Paths, and how patient a host is, may differ between hosts.
    options = replace(case.options, referee=None, timeout=None, cache=True)
    given = {
        "release": __version__,
        "trace": digest(to_json(b.recording.manifest)),
        "options": digest(to_json(options), family(case.a.settings, "config.")),
    }
    ranks = a.runner.question("join_ranks", _WAITING, checkpoint=str(a.runner.model), given=given)
    for rank, theirs in enumerate(ranks):
        for key, words in _MUST_BE_THE_SAME.items():
            if theirs.get(key) != ranks[0][key]:
                raise CaseError(f"Rank {rank} has {words} than rank 0. Give every rank the same.")
    return [theirs["stamps"] for theirs in ranks]
