"""Follows one request through a rank's model runner: its rows, logits, tokens, cache and state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch

from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.names import CACHES, STATES
from bisect_hooks.core.types import Drafts, Request, Rows, Site, Tokens, Watch
from bisect_hooks.engines.batched.hooks import Hooks
from bisect_hooks.engines.batched.runner import Runner, Span
from bisect_hooks.engines.batched.structure import Structure
from bisect_hooks.engines.torch.arrays import TORCH, format_of
from bisect_hooks.engines.torch.drafted import rows_by_step

# Two passes over the same tokens round differently in half precision, by up to a few percent in a deep layer.
_ANOTHER_PASS = "float8_e4m3"


class Follower:
    """`layouts` are those of the layers whose cache can be read."""

    def __init__(
        self, runner: Runner, structure: Structure, layouts: dict[int, str], request: Request, watch: Watch
    ) -> None:
        self._runner, self._structure, self._layouts = runner, structure, layouts
        self._request, self._watch = request, watch
        # By layer and sequence: the first position, and the keys and values, read in the step's earlier chunks.
        self._behind: dict[tuple[int, int], tuple[int, list[torch.Tensor]]] = {}
        self._swapped: set[tuple[int, int]] = set()  # by layer and sequence, within the step
        self._chosen: list[list[int]] = [[] for _ in request.sequences]
        self._offered: list[Rows] = []
        self._pass_start = 0  # in `_offered`
        self._accepted = self._rejected = 0

    def hook(self, stack: ExitStack) -> None:
        Hooks(self._runner, self._structure, self._offer_pass).install(stack)

    @property
    def chosen(self) -> list[Tokens]:
        return [tuple(tokens) for tokens in self._chosen]

    @property
    def drafts(self) -> Drafts:
        return Drafts(self._request.index, self._accepted, self._rejected)

    def drain(self) -> list[Rows]:
        offered, self._offered, self._pass_start = self._offered, [], 0
        return offered

    def on_logits(self, logits: torch.Tensor) -> None:
        for span in self._runner.spans():
            for layer in self._layouts:
                if any(self._watch.wants(layer, name) for name in CACHES):
                    self._offer_cache(layer, span)
            if self._ends_step(span):
                self._offer_states(span)
                made_in = format_of(self._runner.dtype)
                own = logits[self._runner.logit_rows(span)]
                self._offer(span, None, "logits", span.positions[-len(own) :], own, made_in)

    def on_tokens(self, tokens: torch.Tensor) -> None:
        for span in filter(self._ends_step, self._runner.spans()):
            chosen = self._chosen[span.sequence]
            chosen.append(int(tokens[span.index]))
            if self._request.forced:
                tokens[span.index] = self._request.forced[span.sequence][len(chosen) - 1]

    def on_verified(self, tokens: torch.Tensor, counts: torch.Tensor) -> None:
        """Where a forced token is not the one chosen, the drafts after it count as rejected."""
        made: dict[int, range] = {}
        for span in filter(self._ends_step, self._runner.spans()):
            chosen, forced = self._chosen[span.sequence], self._request.forced
            first, rows = len(chosen), self._runner.logit_rows(span)
            for place in range(min(int(counts[span.index]), self._request.steps - first)):
                chosen.append(int(tokens[span.index, place]))
                if forced and chosen[-1] != forced[span.sequence][first + place]:
                    tokens[span.index, place] = forced[span.sequence][first + place]
                    counts[span.index] = place + 1
                    break
            made[span.sequence] = range(first, len(chosen))
            self._accepted += len(chosen) - first - 1
            self._rejected += rows.stop - rows.start - int(counts[span.index])
        dealt = self._offered[: self._pass_start]
        for offered in self._offered[self._pass_start :]:
            sequence = offered.site.sequence
            last = len(self._request.sequences[sequence]) - 1
            dealt += _by_step(offered, last, made[sequence]) if sequence in made else [offered]
        self._offered, self._pass_start = dealt, len(dealt)

    def _ends_step(self, span: Span) -> bool:
        done = len(self._chosen[span.sequence])
        newest = len(self._request.sequences[span.sequence]) - 1 + done
        rows = self._runner.logit_rows(span)
        with_logits = rows.stop - rows.start  # the newest token, and those that were drafted after it
        return done < self._request.steps and span.positions[-with_logits] == newest

    def _offer_pass(self, layer: int | None, tensor: str, values: torch.Tensor) -> None:
        watch, format = self._watch, None
        if not watch.wants(layer, tensor):
            return
        if tensor == "attn" and layer in self._structure.attention:  # it reads what the cache has rounded
            cache = self._runner.storage(self._structure.attention[layer]).format
            format = cache and coarsest([cache, format_of(values.dtype)])
        for span in self._runner.spans():
            positions, rows = span.positions, values[span.rows]
            if len(rows) < len(positions):
                continue
            if watch.positions is not None and tensor not in (*watch.whole, *watch.sketch):
                # The tap would drop the others, but only after they had left the device and the process.
                last = len(self._request.sequences[span.sequence]) - 1
                keep = np.flatnonzero((positions >= last) | np.isin(positions, watch.positions))
                positions, rows = positions[keep], rows[torch.as_tensor(keep, device=rows.device)]
            self._offer(span, layer, tensor, positions, rows, format)

    def _offer(
        self,
        span: Span,
        layer: int | None,
        tensor: str,
        positions: np.ndarray,
        values: torch.Tensor,
        format: str | None = None,
    ) -> None:
        shard = self._structure.shard(tensor, values.shape[1])
        if len(positions) and (shard or self._runner.rank == 0):
            site = Site(self._request.index, span.sequence, len(self._chosen[span.sequence]), layer, tensor)
            host = TORCH.take(values, None).copy()
            self._offered.append(Rows(site, positions, host, format or format_of(values.dtype), shard=shard))

    def _offer_states(self, span: Span) -> None:
        for layer, mixer in self._structure.mixers.items():
            if any(self._watch.wants(layer, name) for name in STATES):
                for name, state in self._runner.state(mixer, span).items():
                    self._offer(span, layer, name, span.positions[-1:], state.reshape(1, -1))

    def _offer_cache(self, layer: int, span: Span) -> None:
        """All that the step could attend to, once it ends."""
        attention, key = self._structure.attention[layer], (layer, span.sequence)
        window, pages = self._runner.window(attention), self._runner.pages(attention, span)
        if self._runner.swapped_slots(attention, span):
            self._swapped.add(key)
        if pages is None or not (window or self._ends_step(span)):
            return
        # Blocks behind a window go to other sequences, so each chunk's part is read while it is there.
        first = max(span.positions[0] - window + 1, 0) if window else 0
        end = span.positions[-1] + 1
        halves = list(pages.read(self._layouts[layer], np.arange(first, end)))
        start, earlier = self._behind.pop(key, (first, []))
        if start < first:
            halves = [torch.cat([old[: first - start], new]) for old, new in zip(earlier, halves)]
            first = start
        if not self._ends_step(span):
            self._behind[key] = first, halves
            return
        format = pages.storage.format
        if key in self._swapped and self._runner.dtype is not torch.float32:
            format = coarsest([format or _ANOTHER_PASS, _ANOTHER_PASS])
        self._swapped.discard(key)
        for name, half in zip(CACHES, halves):
            self._offer(span, layer, name, np.arange(first, end), half, format)


def _by_step(rows: Rows, last: int, steps: range) -> Iterator[Rows]:
    """`last` is the prompt's last position. Rows past `steps` were rejected, and are dropped."""
    for step, part in rows_by_step(rows.site.tensor, rows.positions, last, steps):
        site = rows.site._replace(step=step)
        yield replace(rows, site=site, positions=rows.positions[part], values=rows.values[part])
