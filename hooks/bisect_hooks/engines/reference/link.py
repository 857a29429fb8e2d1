"""Messages between the ranks that torchrun has started, over gloo.

A message is a line of JSON and an array in numpy's format. torch's own calls for objects would unpickle them.
"""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.errors import Refusal, first_line

JOIN_MINUTES = 5
# A rank that ends closes its connections, which the others notice at once. For one that hangs there is --timeout.
_PATIENCE = timedelta(days=7)


class RankGone(Refusal):
    def __init__(self, rank: int) -> None:
        super().__init__(
            f"Rank {rank} has stopped, or cannot be reached. See what it printed, then start every rank again."
        )


@dataclass(frozen=True)
class Message:
    fields: dict[str, Any] = field(default_factory=dict)
    array: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))


class Link:
    """Making one waits for every rank. `send` and `receive` wait for the other end, and raise RankGone."""

    def __init__(self) -> None:
        try:
            torch.distributed.init_process_group("gloo", timeout=timedelta(minutes=JOIN_MINUTES))
        except (RuntimeError, ValueError) as error:
            raise Refusal(
                f"The ranks did not meet ({first_line(error)}). See what the others printed. Each must have "
                f"loaded the model within {JOIN_MINUTES} minutes of the first."
            ) from None
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._gone: int | None = None

    def send(self, rank: int, message: Message) -> None:
        stream = io.BytesIO()
        stream.write(json.dumps(message.fields).encode() + b"\n")
        np.save(stream, message.array, allow_pickle=False)
        data = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
        self._transfer(torch.distributed.isend, torch.tensor([len(data)]), rank)
        self._transfer(torch.distributed.isend, data, rank)

    def receive(self, rank: int) -> Message:
        length = torch.tensor([0])
        self._transfer(torch.distributed.irecv, length, rank)
        data = torch.empty(int(length), dtype=torch.uint8)
        self._transfer(torch.distributed.irecv, data, rank)
        stream = io.BytesIO(data.numpy().tobytes())
        return Message(json.loads(stream.readline()), np.load(stream, allow_pickle=False))

    def exchange(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank calls it, and gets what each of them gave."""
        if self.rank != 0:
            self.send(0, Message(own))
            return self.receive(0).fields["ranks"]
        others = range(1, self.ranks)
        every = [own, *(self.receive(rank).fields for rank in others)]
        for rank in others:
            self.send(rank, Message({"ranks": every}))
        return every

    def _transfer(self, start: Callable[..., Any], tensor: torch.Tensor, rank: int) -> None:
        # After a failure the other ranks' answers are out of step, so nothing more may be taken from them.
        if self._gone is not None:
            raise RankGone(self._gone)
        try:
            start(tensor, rank).wait(_PATIENCE)
        except RuntimeError:
            self._gone = rank
            raise RankGone(rank) from None
