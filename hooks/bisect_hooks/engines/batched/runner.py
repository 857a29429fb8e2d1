"""What differs between the libraries, and between their releases, inside one rank."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from bisect_hooks.engines.batched.paged import Pages
from bisect_hooks.engines.batched.storage import CacheStorage
from bisect_hooks.engines.torch.state import substituted


@dataclass(frozen=True)
class Span:
    """One sequence's part of a pass."""

    index: int  # in the runner's batch
    sequence: int
    row: int  # its first, among the pass's flat rows
    positions: np.ndarray

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + len(self.positions))


class Listener(Protocol):
    def on_logits(self, logits: torch.Tensor) -> None:
        """The pass is over, and nothing has touched its logits [row, token]: see `Runner.logit_rows`."""

    def on_tokens(self, tokens: torch.Tensor) -> None:
        """The sampler's choice [batch index], which may be changed in place."""

    def on_verified(self, tokens: torch.Tensor, counts: torch.Tensor) -> None:
        """The same under speculation, for the first `counts` [batch index] of `tokens` [batch index, token]."""


class Runner(ABC):
    """A library's model runner, as we read it."""

    package: str
    model: Any
    dtype: torch.dtype
    rank: int
    ranks: int
    speculates = False

    @abstractmethod
    def follow(self, stack: ExitStack, names: Sequence[str], listener: Listener) -> None:
        """Until `stack` closes, keep track of the requests with these names. This adds nothing to the layers."""

    @abstractmethod
    def uncompile(self, stack: ExitStack) -> None:
        """Hooks fire only in Python, so set compiled code and graphs aside."""

    @abstractmethod
    def spans(self) -> list[Span]:
        """Of the pass under way."""

    @abstractmethod
    def is_attention(self, module: Any) -> bool:
        """Whether this is the module that is handed q, k and v, and writes the cache."""

    @abstractmethod
    def storage(self, attention: Any) -> CacheStorage: ...

    @abstractmethod
    def pages(self, attention: Any, span: Span) -> Pages | None: ...

    @abstractmethod
    def window(self, attention: Any) -> int | None:
        """How many positions a token sees, its own included."""

    def logit_rows(self, span: Span) -> slice:
        """One for the newest token, and one for each that was drafted after it."""
        return slice(span.index, span.index + 1)

    def has_state(self, module: Any) -> bool:
        return False

    def state(self, mixer: Any, span: Span) -> dict[str, torch.Tensor]:
        """What a module that `has_state` carries on after this pass, by our names."""
        return {}

    def whole_output(self, arguments: Sequence[Any], output: Any) -> Any:
        """What a layer that was given `arguments` puts out, if the library keeps a part of it aside."""
        return output

    def is_partial_sum(self, module: Any) -> bool:
        """Whether the ranks' outputs of this module have yet to be added up."""
        return self.ranks > 1 and not getattr(module, "reduce_results", True)

    def swapped_slots(self, attention: Any, span: Span) -> bool:
        """Whether, since the last call, some entries were given up for another sequence's of the same tokens."""
        return False


def spans_of(sequences: Iterable[int | None], starts: Iterable[int], lengths: Iterable[int]) -> list[Span]:
    """From each batch entry's sequence (None for another request's), its first position and its number of rows."""
    spans, row = [], 0
    for index, (sequence, start, length) in enumerate(zip(sequences, starts, lengths)):
        if sequence is not None and length:
            spans.append(Span(index, sequence, row, int(start) + np.arange(length)))
        row += int(length)
    return spans


def wrap(stack: ExitStack, owner: Any, method: str, around: Callable[..., Any]) -> None:
    """Until `stack` closes, a call of the method is `around(the method, its arguments)`."""
    stack.enter_context(substituted(vars(owner), method, partial(around, getattr(owner, method))))
