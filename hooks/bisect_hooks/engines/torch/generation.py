"""One call of `generate`: which positions each forward pass runs, and whose rows a tensor holds."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Request, Site
from bisect_hooks.engines.torch.arrays import TORCH, from_host


class Generation:
    """Prompts are padded on the left, so a column of the batch is a position plus its sequence's padding."""

    def __init__(self, request: Request, tap: Tap) -> None:
        self.request, self._tap = request, tap
        self._width = max(map(len, request.sequences))
        self._padding = [self._width - len(tokens) for tokens in request.sequences]
        self.step = 0
        self.chosen: list[list[int]] = [[] for _ in request.sequences]
        self.start = self.end = 0  # the columns of the forward pass under way
        self.offered: set[tuple[int | None, str]] = set()  # in that pass
        self._rows: list[tuple[int, int, np.ndarray]] = []

    def inputs(self, pad: int, device: torch.device) -> dict[str, torch.Tensor]:
        rows = list(zip(self._padding, self.request.sequences))
        return {
            "input_ids": torch.tensor([[pad] * n + list(tokens) for n, tokens in rows], device=device),
            "attention_mask": torch.tensor(
                [[0] * n + [1] * len(tokens) for n, tokens in rows], device=device
            ),
        }

    def begin_pass(self, length: int) -> None:
        """A prefill may come in chunks. A later step ends at the newest token, however far back it starts."""
        self.end = self.end + length if self.step == 0 else self._width + self.step
        self.start = self.end - length
        self._rows = self._unpadded(self.start, self.end)
        self.offered.clear()

    @property
    def ends_step(self) -> bool:
        return self.end == self._width + self.step

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """The last logits processor: notes the model's own choice, then imposes the forced one."""
        if input_ids.shape[1] != self._width + self.step or not self.ends_step:
            raise Refusal(
                "generate does not choose one token at a time, as with prompt lookup or a draft model, "
                "and such a loop cannot be followed. Take it out of the patch."
            )
        for chosen, token in zip(self.chosen, scores.argmax(-1).tolist()):
            chosen.append(token)
        if self.request.forced is not None:
            scores = torch.full_like(scores, -torch.inf)
            for sequence, tokens in enumerate(self.request.forced):
                scores[sequence, tokens[min(self.step, len(tokens) - 1)]] = 0
        self.step += 1
        return scores

    def offer(self, layer: int | None, name: str, tensor: Any, heads_first: bool = True) -> Any:
        """Offer a tensor of this pass. Returns it, or a copy that holds the tap's rows.

        `heads_first` settles the order of a 4-D tensor's axes when there are as many heads as tokens.
        """
        by_token = self._by_token(tensor, heads_first)
        if by_token is None or (layer, name) in self.offered:
            return tensor
        self.offered.add((layer, name))
        result = tensor
        for sequence, skip, positions in self._rows:
            values = by_token[sequence, skip:] if skip else by_token[sequence]
            site = Site(self.request.index, sequence, self.step, layer, name)
            given = self._tap(site, positions, values.flatten(1) if values.ndim > 2 else values, None, TORCH)
            if given is not None:
                result = tensor.clone() if result is tensor else result
                places = torch.as_tensor(given.positions - positions[0] + skip, device=tensor.device)
                target: Any = self._by_token(result, heads_first)
                target[sequence, places] = from_host(given.values, tensor).reshape(-1, *values.shape[1:])
        return result

    def offer_columns(
        self, layer: int | None, name: str, values: torch.Tensor, start: int, format: str | None = None
    ) -> None:
        """Offer `values` [sequence, column, ...], which begin at column `start`, only to be read."""
        for sequence, skip, positions in self._unpadded(start, start + values.shape[1]):
            site = Site(self.request.index, sequence, self.step, layer, name)
            self._tap(site, positions, values[sequence, skip:].flatten(1), format, TORCH)

    def _unpadded(self, start: int, end: int) -> list[tuple[int, int, np.ndarray]]:
        """Each sequence with tokens in these columns, how many columns to skip, and the positions of the rest."""
        return [
            (sequence, max(padding - start, 0), np.arange(max(start - padding, 0), end - padding))
            for sequence, padding in enumerate(self._padding)
            if end > padding
        ]

    def _by_token(self, tensor: Any, heads_first: bool) -> torch.Tensor | None:
        """A view [sequence, token, ...], or None for what has no row for each token."""
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            return None
        shape, batch, length = tensor.shape, len(self._padding), self.end - self.start
        if len(shape) == 2:
            return tensor.unflatten(0, (batch, length)) if shape[0] == batch * length else None
        if len(shape) not in (3, 4) or shape[0] != batch:
            return None
        if len(shape) == 4 and shape[2] == length and (heads_first or shape[1] != length):
            return tensor.transpose(1, 2)
        return tensor if shape[1] == length else None
