"""Follows one request through a rank's model runner: whose rows are whose, the logits, the tokens, the cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.names import CACHES
from bisect_hooks.core.types import Request, Rows, Site, Watch
from bisect_hooks.engines.torch.arrays import TORCH, format_of
from bisect_hooks.engines.torch.state import substituted
from bisect_hooks.engines.vllm.hooks import Hooks, uncompile
from bisect_hooks.engines.vllm.paged import Pages
from bisect_hooks.engines.vllm.structure import Structure

SEQUENCE = "bisect_sequence"  # in a prompt's `extra_args`: its place in the batch


@dataclass(frozen=True)
class Span:
    """One sequence's part of a pass."""

    index: int  # in the runner's batch
    sequence: int
    row: int  # its first, among the pass's flat rows
    positions: np.ndarray


class Follower:
    """`layouts` are those of the layers whose cache can be read."""

    def __init__(
        self, runner: Any, structure: Structure, layouts: dict[int, str], request: Request, watch: Watch
    ) -> None:
        self._runner, self._structure, self._layouts = runner, structure, layouts
        self._request, self._watch = request, watch
        self._scheduled: dict[str, int] = {}
        self._spans: list[Span] | None = None
        self._behind: dict[tuple[int, int], tuple[int, list[torch.Tensor]]] = {}
        self._chosen: list[list[int]] = [[] for _ in request.sequences]
        self.offered: list[Rows] = []
        cache = runner.cache_config.cache_dtype
        # Attention reads what the cache has rounded.
        self._attn_format = ("float8_e5m2" if "e5m2" in cache else "float8_e4m3") if "fp8" in cache else None

    def install(self, stack: ExitStack) -> None:
        """A blind run gets nothing inside the model: it is the deployed one."""
        runner, execute = self._runner, self._runner.execute_model

        def execute_model(schedule: Any, *args: Any, **kwargs: Any) -> Any:
            self._scheduled, self._spans = schedule.num_scheduled_tokens, None
            return execute(schedule, *args, **kwargs)

        stack.enter_context(substituted(vars(runner), "execute_model", execute_model))
        stack.enter_context(runner.sampler.register_forward_pre_hook(self._before_sampling, with_kwargs=True))
        stack.enter_context(runner.sampler.register_forward_hook(self._after_sampling))
        if not self._watch.blind:
            uncompile(stack, runner)
            Hooks(self._structure, self._offer_pass).install(stack)

    @property
    def chosen(self) -> list[tuple[int, ...]]:
        return [tuple(tokens) for tokens in self._chosen]

    def spans(self) -> list[Span]:
        """Worked out on first use, since the runner orders its batch after the pass has begun."""
        if self._spans is None:
            batch, row, self._spans = self._runner.input_batch, 0, []
            for index, name in enumerate(batch.req_ids):
                sequence = self._runner.requests[name].sampling_params.extra_args[SEQUENCE]
                positions = int(batch.num_computed_tokens_cpu[index]) + np.arange(self._scheduled[name])
                self._spans.append(Span(index, sequence, row, positions))
                row += len(positions)
        return self._spans

    def pages(self, layer: int, span: Span) -> Pages | None:
        attention = self._structure.attention[layer]
        cache = attention.kv_cache[0] if isinstance(attention.kv_cache, list) else attention.kv_cache
        for number, group in enumerate(self._runner.kv_cache_config.kv_cache_groups):
            if attention.layer_name in group.layer_names:
                table = self._runner.input_batch.block_table[number]
                return Pages(cache, table.get_numpy_array()[span.index].copy(), table.block_size)
        return None

    def _ends_step(self, span: Span) -> bool:
        done = len(self._chosen[span.sequence])
        newest = len(self._request.sequences[span.sequence]) - 1 + done
        return done < self._request.steps and span.positions[-1] == newest

    def _offer_pass(self, layer: int | None, tensor: str, values: torch.Tensor) -> None:
        watch, spans = self._watch, self.spans()
        if not watch.wants(layer, tensor) or len(values) < spans[-1].row + len(spans[-1].positions):
            return
        for span in spans:
            positions, rows = span.positions, values[span.row : span.row + len(span.positions)].flatten(1)
            if watch.positions is not None and tensor not in (*watch.whole, *watch.sketch):
                # The tap would drop the others, but only after they had left the device and the process.
                last = len(self._request.sequences[span.sequence]) - 1
                keep = np.flatnonzero((positions >= last) | np.isin(positions, watch.positions))
                positions, rows = positions[keep], rows[torch.as_tensor(keep, device=rows.device)]
            self._offer(span, layer, tensor, positions, rows, self._attn_format if tensor == "attn" else None)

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
        if len(positions) and (shard or self._structure.rank == 0):
            site = Site(self._request.index, span.sequence, len(self._chosen[span.sequence]), layer, tensor)
            host = TORCH.take(values, None).copy()
            self.offered.append(Rows(site, positions, host, format or format_of(values.dtype), shard=shard))

    def _before_sampling(self, sampler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        logits = args[0] if args else kwargs["logits"]
        made_in = format_of(self._runner.model_config.dtype)
        for span in self.spans():
            for layer in self._layouts:
                if any(self._watch.wants(layer, name) for name in CACHES):
                    for name, positions, values in self._read_cache(layer, span):
                        self._offer(span, layer, name, positions, values)
            if self._ends_step(span):
                self._offer(span, None, "logits", span.positions[-1:], logits[span.index, None], made_in)

    def _read_cache(self, layer: int, span: Span) -> Iterator[tuple[str, np.ndarray, torch.Tensor]]:
        """All that the step could attend to, once it ends."""
        window, pages = self._structure.attention[layer].sliding_window, self.pages(layer, span)
        if pages is None or not (window or self._ends_step(span)):
            return
        # Blocks behind a window go to other sequences, so each chunk's part is read while it is there.
        first, end = max(span.positions[0] - window + 1, 0) if window else 0, span.positions[-1] + 1
        halves = list(pages.read(self._layouts[layer], np.arange(first, end)))
        start, earlier = self._behind.pop((layer, span.sequence), (first, []))
        if start < first:
            halves = [torch.cat([old[: first - start], new]) for old, new in zip(earlier, halves)]
            first = start
        if self._ends_step(span):
            yield from ((name, np.arange(first, end), half) for name, half in zip(CACHES, halves))
        else:
            self._behind[layer, span.sequence] = first, halves

    def _after_sampling(self, sampler: Any, args: tuple[Any, ...], output: Any) -> None:
        for span in filter(self._ends_step, self.spans()):
            chosen = self._chosen[span.sequence]
            chosen.append(int(output.sampled_token_ids[span.index, 0]))
            if self._request.forced:
                output.sampled_token_ids[span.index, 0] = self._request.forced[span.sequence][len(chosen) - 1]
