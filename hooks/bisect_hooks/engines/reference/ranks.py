"""The reference under torchrun: every layer is divided among the ranks, which all work on it at the same time.

Rank 0 makes the comparison. For each product with a large weight it sends out the rows, and every rank multiplies
them by its own share of the weight, from its own copy of the checkpoint. Ranks that owned whole layers would only
take turns, because a pass needs one layer after the other.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.model_files import read_model_files
from bisect_hooks.core.products import Matrix, dividing
from bisect_hooks.core.wire import from_json, to_json
from bisect_hooks.engines.reference.copies import layers_digest, sample_digest
from bisect_hooks.engines.reference.link import Link, Message, RankGone
from bisect_hooks.engines.reference.shares import Multiplier, Share, cut, joined

_CALL_SECONDS = 1.0  # `help_rank_0` returns this often, so that --timeout bounds a silence and not the run


class AsRank:
    """The calls that `bisect_cli.recording.ranks` makes of either of the reference's engines."""

    _leader: Leader | None = None
    _follower: Follower

    def join_ranks(self, checkpoint: str, given: dict[str, str]) -> list[dict[str, str]]:
        """Returns what each rank was `given`, with digests of its "checkpoint" and of its files' "stamps"."""
        folder = Path(checkpoint)
        files = read_model_files(folder)
        assert files is not None  # the model has loaded
        own = {**given, "checkpoint": files.config + sample_digest(folder), "stamps": files.weights}
        link = Link()
        if link.rank == 0:
            self._leader = Leader(folder, link)
        else:
            self._follower = Follower(folder, link)
        return link.exchange(own)

    def multiply_on_ranks(self, file: str, matrix: dict[str, Any]) -> None:
        """For the built-in decoder, which runs in the command's process. The product replaces the rows in `file`."""
        np.save(file, self._leading().multiply(np.load(file), from_json(Matrix, matrix)))

    def finish_ranks(self, layers: list[int | None]) -> list[int]:
        return self._leading().finish(layers)

    def help_rank_0(self) -> dict[str, Any]:
        follower, until, problem = self._follower, time.monotonic() + _CALL_SECONDS, None
        try:
            while not follower.finished and time.monotonic() < until:
                follower.answer()
        except RankGone as gone:
            problem = str(gone)
        return {"products": follower.products, "finished": follower.finished, "problem": problem}

    def _leading(self) -> Leader:
        if self._leader is None:
            raise Refusal("Its process ended in mid-run, and left the other ranks. Start every rank again.")
        return self._leader


class Leader:
    """Rank 0. Until `finish`, this process's products with the checkpoint's large weights are divided."""

    def __init__(self, checkpoint: Path, link: Link) -> None:
        self._checkpoint, self._link, self._multiplier = checkpoint, link, Multiplier(checkpoint)
        self._others = range(1, link.ranks)
        self._dividing = ExitStack()
        self._dividing.enter_context(dividing(checkpoint, self.multiply))

    def multiply(self, rows: np.ndarray, matrix: Matrix) -> np.ndarray:
        whole = Share(rows, matrix)
        shares = cut(whole, self._link.ranks)
        for rank in self._others:
            self._link.send(rank, Message({"multiply": to_json(shares[rank].matrix)}, shares[rank].rows))
        own = self._multiplier.product(shares[0])
        return joined(whole, [own, *(self._link.receive(rank).array for rank in self._others)])

    def finish(self, layers: Sequence[int | None]) -> list[int]:
        """Lets the others go. Returns the ranks whose copy of these layers is not the same as this one's."""
        self._dividing.close()
        for rank in self._others:
            self._link.send(rank, Message({"finish": list(layers)}))
        own = layers_digest(self._checkpoint, layers)
        return [rank for rank in self._others if self._link.receive(rank).fields["digest"] != own]


class Follower:
    """Any other rank."""

    def __init__(self, checkpoint: Path, link: Link) -> None:
        self._checkpoint, self._link, self._multiplier = checkpoint, link, Multiplier(checkpoint)
        self.products = 0
        self.finished = False

    def answer(self) -> None:
        """Waits for rank 0's next message."""
        asked = self._link.receive(0)
        if "finish" in asked.fields:
            digest = layers_digest(self._checkpoint, asked.fields["finish"])
            self._link.send(0, Message({"digest": digest}))
            self.finished = True
        else:
            share = Share(asked.array, from_json(Matrix, asked.fields["multiply"]))
            self._link.send(0, Message(array=self._multiplier.product(share)))
            self.products += 1
