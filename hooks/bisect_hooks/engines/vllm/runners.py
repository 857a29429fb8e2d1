"""vLLM's two model runners. The first is gone from 0.34 on; before that, vLLM chooses."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.platforms import current_platform

from bisect_hooks.core.names import STATES
from bisect_hooks.engines.batched.paged import Pages
from bisect_hooks.engines.batched.runner import Listener, Runner, Span, spans_of, wrap
from bisect_hooks.engines.batched.storage import CacheStorage, cache_storage
from bisect_hooks.engines.torch.state import substituted

NAME = "bisect_name"  # in a prompt's `extra_args`, since vLLM changes the name that a request is given
_REJECTED = -1  # in place of a token


class _VllmRunner(Runner):
    package = "vllm"

    def __init__(self, runner: Any) -> None:
        self._runner, self.model, self.dtype = runner, runner.get_model(), runner.model_config.dtype
        self.rank, self.ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        groups = runner.kv_cache_config.kv_cache_groups
        numbers = {name: number for number, group in enumerate(groups) for name in group.layer_names}
        layers = runner.compilation_config.static_forward_context
        self._groups = {layers[name]: number for name, number in numbers.items() if name in layers}
        self._sequences: dict[str, int | None] = {}  # by vLLM's name
        self._scheduled: dict[str, int] = {}
        self._spans: list[Span] | None = None
        self._drafted: dict[str, Sequence[int]] = {}
        self.speculates = runner.speculative_config is not None

    @abstractmethod
    def _batch(self) -> tuple[Sequence[str], Sequence[int]]:
        """The pass's requests in the order of their rows, and the first position of each."""

    @abstractmethod
    def _blocks(self, group: int, span: Span) -> tuple[np.ndarray, int]:
        """The sequence's row of a group's block table, and the size of those blocks."""

    def follow(self, stack: ExitStack, names: Sequence[str], listener: Listener) -> None:
        self._sequences = {}
        numbers = {name: number for number, name in enumerate(names)}
        wrap(stack, self._runner, "execute_model", partial(self._execute, numbers))

    def uncompile(self, stack: ExitStack) -> None:
        for module in self.model.modules():
            if hasattr(module, "do_not_compile"):
                stack.enter_context(substituted(vars(module), "do_not_compile", True))
        for keeper, flag in (
            ("cudagraph_dispatcher", "keys_initialized"),
            ("cudagraph_manager", "_graphs_captured"),
        ):
            if graphs := getattr(self._runner, keeper, None):
                stack.enter_context(substituted(vars(graphs), flag, False))

    def spans(self) -> list[Span]:
        """Worked out on first use, since the runner orders its batch after the pass has begun."""
        if self._spans is None:
            names, starts = self._batch()
            lengths = [self._scheduled[name] for name in names]
            self._spans = spans_of(map(self._sequences.get, names), starts, lengths)
        return self._spans

    def logit_rows(self, span: Span) -> slice:
        if not self._drafted:
            return super().logit_rows(span)
        counts = [1 + len(self._drafted.get(name, ())) for name in self._batch()[0][: span.index + 1]]
        return slice(sum(counts[:-1]), sum(counts))

    def is_attention(self, module: Any) -> bool:
        return type(module).__name__ == "Attention" and hasattr(module, "kv_cache")

    def storage(self, attention: Any) -> CacheStorage:
        scales = attention._k_scale, attention._v_scale
        return cache_storage(
            attention.kv_cache_dtype, attention.head_size, scales, current_platform.fp8_dtype()
        )

    def pages(self, attention: Any, span: Span) -> Pages | None:
        if attention not in self._groups:
            return None
        return Pages(
            _cache_of(attention), *self._blocks(self._groups[attention], span), self.storage(attention)
        )

    def window(self, attention: Any) -> int | None:
        return attention.sliding_window

    def has_state(self, module: Any) -> bool:
        """With more than two parts, the state lags behind, and the other parts hold what it has yet to take in."""
        return hasattr(module, "get_state_shape") and module in self._groups and len(_cache_of(module)) <= 2

    def state(self, mixer: Any, span: Span) -> dict[str, torch.Tensor]:
        """Groups share their memory, so only the sequence's own block means anything."""
        blocks, size = self._blocks(self._groups[mixer], span)
        parts = [part[int(blocks[span.positions[-1] // size])] for part in _cache_of(mixer)]
        if parts[0].ndim != 2:
            return {"recurrent_state": parts[0]}
        if not mamba_utils.is_conv_state_dim_first():
            parts[0] = parts[0].T
        return dict(zip(STATES, parts))

    def _execute(
        self, numbers: dict[str, int], execute: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any
    ) -> Any:
        for new in schedule.scheduled_new_reqs:
            self._sequences[new.req_id] = numbers.get(new.sampling_params.extra_args[NAME])
        if schedule.num_scheduled_tokens:
            self._scheduled, self._spans = schedule.num_scheduled_tokens, None
            self._drafted = schedule.scheduled_spec_decode_tokens
        return execute(schedule, *args, **kwargs)


class FirstRunner(_VllmRunner):
    def follow(self, stack: ExitStack, names: Sequence[str], listener: Listener) -> None:
        def sample(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            listener.on_logits(args[0] if args else kwargs["logits"])
            output = forward(*args, **kwargs)
            listener.on_tokens(output.sampled_token_ids[:, 0])
            return output

        def verify(choose: Callable[..., Any], logits: torch.Tensor, *args: Any) -> Any:
            listener.on_logits(logits)
            output = choose(logits, *args)
            tokens = output.sampled_token_ids
            counts = (tokens != _REJECTED).sum(1)
            listener.on_verified(tokens, counts)
            tokens[torch.arange(tokens.shape[1], device=tokens.device) >= counts[:, None]] = _REJECTED
            return output

        super().follow(stack, names, listener)
        if self.speculates:
            wrap(stack, self._runner, "_sample", verify)
        else:
            wrap(stack, self._runner.sampler, "forward", sample)

    def _batch(self) -> tuple[Sequence[str], Sequence[int]]:
        return self._runner.input_batch.req_ids, self._runner.input_batch.num_computed_tokens_cpu

    def _blocks(self, group: int, span: Span) -> tuple[np.ndarray, int]:
        table = self._runner.input_batch.block_table[group]
        return table.get_numpy_array()[span.index].copy(), table.block_size


class SecondRunner(_VllmRunner):
    def follow(self, stack: ExitStack, names: Sequence[str], listener: Listener) -> None:
        def prepare_attention(prepare: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
            prepared = prepare(batch, *args, **kwargs)
            self._input_batch, self._tables = batch, prepared[0]
            return prepared

        def compute_logits(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            logits = compute(*args, **kwargs)
            listener.on_logits(logits)
            return logits

        def sample(choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as sampling:  # a drafter may borrow the model's head at other times
                wrap(sampling, self.model, "compute_logits", compute_logits)
                output, counts, rejected = choose(*args, **kwargs)
            if self.speculates:
                before = counts.clone()
                listener.on_verified(output.sampled_token_ids, counts)
                rejected += before - counts
            else:
                listener.on_tokens(output.sampled_token_ids[:, 0])
            return output, counts, rejected

        super().follow(stack, names, listener)
        wrap(stack, self._runner, "prepare_attn", prepare_attention)
        wrap(stack, self._runner, "sample", sample)

    def _batch(self) -> tuple[Sequence[str], Sequence[int]]:
        return self._input_batch.req_ids, self._input_batch.num_computed_tokens_np

    def _blocks(self, group: int, span: Span) -> tuple[np.ndarray, int]:
        tables = self._runner.block_tables
        sizes = getattr(tables, "kernel_block_sizes", tables.block_sizes)  # some releases count the kernel's
        return self._tables[group][span.index].cpu().numpy().copy(), sizes[group]


def _cache_of(module: Any) -> Any:
    """Older releases keep a list, with one entry for each pipeline stage."""
    cache = module.kv_cache
    return cache[0] if isinstance(cache, list) and len(cache) == 1 else cache
