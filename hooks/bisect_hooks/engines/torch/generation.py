"""One call of `generate`: which positions each forward pass runs, and whose rows a tensor holds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import label
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Request, Site
from bisect_hooks.engines.torch.aliases import SeenTensors
from bisect_hooks.engines.torch.arrays import TORCH, from_host, is_float, writable_copy
from bisect_hooks.engines.torch.state import substituted

MOST_PADDING = 64  # columns that are recorded


class Speculates(Exception):
    """`generate` has chosen its speculative loop, and has not run the model yet."""


class _SequenceRows(NamedTuple):
    sequence: int
    skip: int  # columns of padding
    positions: np.ndarray  # of the columns after those


class Generation:
    """Prompts are padded on the left, so a column of the batch is a position plus its sequence's padding."""

    def __init__(self, request: Request, tap: Tap, aliases: dict[str, str] | None = None) -> None:
        """With `aliases`, every module is watched: a name may come twice, and an array under many names."""
        self.request, self._tap, self._aliases = request, tap, aliases
        self.layer: int | None = None  # that is running
        self.cache_index: dict[int, int] = {}  # by layer, where that is not its own number
        self._seen = SeenTensors()  # in the pass under way
        self._width = max(map(len, request.sequences))
        self._padding = [self._width - len(tokens) for tokens in request.sequences]
        self.step = 0
        self.chosen: list[list[int]] = [[] for _ in request.sequences]
        self.start = self.end = 0  # the columns of the forward pass under way
        self.first = 0  # the first of them that the layer under way is given
        self.offered: set[tuple[int | None, str]] = set()  # in that pass
        self._rows: list[_SequenceRows] = []

    def inputs(self, pad: int, device: torch.device) -> dict[str, torch.Tensor]:
        rows = list(zip(self._padding, self.request.sequences))
        return {
            "input_ids": torch.tensor([[pad] * n + list(tokens) for n, tokens in rows], device=device),
            "attention_mask": torch.tensor(
                [[0] * n + [1] * len(tokens) for n, tokens in rows], device=device
            ),
        }

    @contextmanager
    def following(self, model: Any) -> Iterator[dict[str, Any]]:
        """Call `generate` inside this block, with the further arguments that it yields."""

        def speculate(*args: Any, **kwargs: Any) -> None:
            raise Speculates

        # A patch may ask for drafts in many ways, all of which lead to this method.
        with substituted(vars(model), "_get_candidate_generator", speculate):
            yield {}

    def begin_pass(self, length: int) -> None:
        """A prefill may come in chunks. A later step ends at the newest token, however far back it starts."""
        self._begin_columns(self.end + length if self.step == 0 else self._width + self.step, length)

    def _begin_columns(self, end: int, length: int) -> None:
        self.end = end
        self.start = self.first = self.end - length
        self._rows = self._unpadded(self.start, self.end)
        self.offered.clear()
        self._seen = SeenTensors()

    def enter_layer(self, layer: int, hidden: Any) -> None:
        """Layers that write no cache may be given only the last tokens, whose logits are wanted."""
        self.layer = layer
        shape: tuple[int, ...] = getattr(hidden, "shape", ())
        if len(shape) == 3 and shape[0] == len(self._padding) and 0 < shape[1] <= self.end - self.start:
            self.first = self.end - shape[1]
            self._rows = self._unpadded(self.first, self.end)

    @property
    def ends_step(self) -> bool:
        return self.end == self._width + self.step

    @property
    def steps(self) -> range:
        """Those whose logits the pass under way makes."""
        return range(self.step, self.step + 1)

    def once_settled(self, action: Callable[[], None]) -> None:
        """Does it as soon as the cache holds no token that may yet be rejected."""
        action()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """The last logits processor: notes the model's own choice, then imposes the forced one."""
        if input_ids.shape[1] != self._width + self.step or not self.ends_step:
            raise Refusal(
                "generate runs a loop that is neither transformers' greedy one nor its speculative one, "
                "and cannot be followed. If a patch asks for it, take that out."
            )
        for chosen, token in zip(self.chosen, scores.argmax(-1).tolist()):
            chosen.append(token)
        self.step += 1
        return self._forced(scores, self.step - 1)

    def _forced(self, scores: torch.Tensor, step: int) -> torch.Tensor:
        if self.request.forced is not None:
            scores = torch.full_like(scores, -torch.inf)
            for sequence, tokens in enumerate(self.request.forced):
                scores[sequence, tokens[min(step, len(tokens) - 1)]] = 0
        return scores

    def offer(self, layer: int | None, name: str, tensor: Any, heads_first: bool = True) -> Any:
        """Offer a tensor of this pass. Returns it, or a copy that holds the tap's rows.

        `heads_first` settles the order of a 4-D tensor's axes when there are as many heads as tokens.
        """
        if not is_float(tensor):
            return tensor
        return self._offer(layer, name, tensor, partial(self._by_token, heads_first=heads_first))

    def offer_any(
        self, layer: int | None, name: str, tensor: torch.Tensor, by_head: bool = False
    ) -> torch.Tensor:
        """The same for a tensor of unknown layout. One that was offered before is only noted as an alias.

        With `by_head`, a matrix may have several rows for each token, one after another.
        """
        queries, keys = self.end - self.first, self.end
        by_key = tensor.ndim == 4 and tensor.shape[2:] == (queries, keys)  # such as a bias on the scores
        if tensor.is_complex() or tensor.dtype is torch.bool or by_key:
            return tensor
        earlier = self._seen.name_of(tensor)
        if earlier and (layer, name) not in self.offered and self.is_alias(label(layer, name), earlier):
            self.offered.add((layer, name))
            return tensor
        return self._offer(layer, name, tensor, partial(self._by_any_token_axis, by_head=by_head))

    def remember(self, layer: int | None, name: str, tensor: torch.Tensor) -> None:
        """If `tensor` turns up again unchanged, it is an alias of this name."""
        if self._aliases is not None and (layer, name) in self.offered:
            self._seen.add(tensor, label(layer, name))

    def is_alias(self, own: str, earlier: str) -> bool:
        if self._aliases is None or self._tap.replaces:
            return False
        return self._aliases.setdefault(own, earlier) == earlier

    def offer_state(self, layer: int, name: str, parts: list[torch.Tensor]) -> None:
        """What a layer carries on after this pass, each part [sequence, ...]. The tap's rows are put in place."""
        for sequence, _, positions in self._rows:
            own = [part[sequence] for part in parts if len(part) > sequence]
            if not own:
                continue
            site = Site(self.request.index, sequence, self.step, layer, name)
            given = self._tap(
                site, positions[-1:], torch.cat([part.flatten() for part in own])[None], None, TORCH
            )
            if given is not None:
                rows = torch.tensor(given.values[0]).split([part.numel() for part in own])
                for part, row in zip(own, rows):
                    part.copy_(row.view(part.shape))

    def offer_padding(self, layer: int, name: str, tensor: torch.Tensor) -> None:
        """The last of the columns before each sequence, so that a state which they leak into can be explained."""
        if self.step or tensor.shape[:2] != (len(self._padding), self.end - self.first) or self._tap.replaces:
            return
        for sequence, skip, positions in self._rows:
            if skip:
                columns = tensor[sequence, max(skip - MOST_PADDING, 0) : skip].flatten()[None]
                self._tap(
                    Site(self.request.index, sequence, 0, layer, name), positions[:1], columns, None, TORCH
                )

    def _offer(
        self, layer: int | None, name: str, tensor: torch.Tensor, view: Callable[[torch.Tensor], Any]
    ) -> torch.Tensor:
        by_token = view(tensor)
        if by_token is None:
            return tensor
        if (layer, name) in self.offered:
            if self._aliases is None:
                return tensor
            calls = (f"{name}:call{number}" for number in itertools.count(2))
            name = next(call for call in calls if (layer, call) not in self.offered)
        self.offered.add((layer, name))
        result = tensor
        for sequence, skip, positions in self._rows:
            values = by_token[sequence, skip:] if skip else by_token[sequence]
            site = Site(self.request.index, sequence, self.step, layer, name)
            given = self._tap(site, positions, values.flatten(1) if values.ndim > 2 else values, None, TORCH)
            if given is not None:
                result = writable_copy(tensor) if result is tensor else result
                places = torch.as_tensor(given.positions - positions[0] + skip, device=tensor.device)
                view(result)[sequence, places] = from_host(given.values, tensor).reshape(
                    -1, *values.shape[1:]
                )
        self.remember(layer, name, result)
        return result

    @property
    def padded(self) -> bool:
        return any(self._padding)

    def offer_columns(
        self, layer: int | None, name: str, values: torch.Tensor, start: int, format: str | None = None
    ) -> None:
        """Offer `values` [sequence, column, ...], which begin at column `start`, only to be read."""
        for sequence, skip, positions in self._unpadded(start, start + values.shape[1]):
            site = Site(self.request.index, sequence, self.step, layer, name)
            self._tap(site, positions, values[sequence, skip:].flatten(1), format, TORCH)

    def rows_of(self, tensor: torch.Tensor) -> Iterator[tuple[int, np.ndarray, torch.Tensor]]:
        """Each sequence, its positions, and [position, channel]. What has no row for each token is the last one's."""
        by_token = self._by_token(tensor, heads_first=True)
        for sequence, skip, positions in self._rows:
            if by_token is not None:
                yield sequence, positions, by_token[sequence, skip:].reshape(len(positions), -1)
            else:
                own = tensor[sequence] if tensor.shape[:1] == (len(self._padding),) else tensor
                yield sequence, positions[-1:], own.reshape(1, -1)

    def _unpadded(self, start: int, end: int) -> list[_SequenceRows]:
        """Of each sequence that has tokens in these columns."""
        return [
            _SequenceRows(
                sequence, max(padding - start, 0), np.arange(max(start - padding, 0), end - padding)
            )
            for sequence, padding in enumerate(self._padding)
            if end > padding
        ]

    def _by_token(self, tensor: torch.Tensor, heads_first: bool) -> torch.Tensor | None:
        """A view [sequence, token, ...], or None for what has no row for each token."""
        shape, batch, length = tensor.shape, len(self._padding), self.end - self.first
        if len(shape) == 2:
            return tensor.unflatten(0, (batch, length)) if shape[0] == batch * length else None
        if len(shape) not in (3, 4) or shape[0] != batch:
            return self._by_any_token_axis(tensor)
        if len(shape) == 4 and shape[2] == length and (heads_first or shape[1] != length):
            return tensor.transpose(1, 2)
        return tensor if shape[1] == length else None

    def _by_any_token_axis(self, tensor: torch.Tensor, by_head: bool = False) -> torch.Tensor | None:
        """The same where the axes may come in any order."""
        shape, batch, length = tensor.shape, len(self._padding), self.end - self.first
        if not tensor.numel() or len(shape) < 2:
            return None
        if len(shape) == 2:
            heads, left = divmod(shape[0], batch * length)
            return (
                tensor.unflatten(0, (batch, length, heads)) if not left and (by_head or heads == 1) else None
            )
        axes = itertools.permutations(range(len(shape) - 1), 2)
        found = [(b, t) for b, t in axes if (shape[b], shape[t]) == (batch, length)]
        found = [(b, t) for b, t in found if b < t] or found
        # With as many heads as tokens, the tokens are those that lie further apart in memory.
        return tensor.movedim(max(found, key=lambda pair: tensor.stride(pair[1])), (0, 1)) if found else None
