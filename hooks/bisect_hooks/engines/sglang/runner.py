"""SGLang's model runner, and its radix cache by position.

When two requests compute the same prefix, SGLang keeps one copy. In half precision, the step that swaps them
may move an entry by up to 12%.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel

from bisect_hooks.engines.batched.paged import Pages
from bisect_hooks.engines.batched.runner import Listener, Runner, Span, spans_of, wrap
from bisect_hooks.engines.batched.storage import CacheStorage, cache_storage
from bisect_hooks.engines.torch.arrays import format_of
from bisect_hooks.engines.torch.state import substituted

# Pools in which a token's index is its slot. Others move their entries, which no probe at the start would show.
_PLAIN_POOLS = ("MHATokenToKVPool", "HybridLinearKVPool")
_WINDOW_POOL = "SWAKVPool"  # its layers with a window have slots of their own


class SglangRunner(Runner):
    package = "sglang"

    def __init__(self, runner: Any) -> None:
        self._runner, self.model, self.dtype = runner, runner.model, runner.dtype
        self.rank, self.ranks = get_parallel().tp_group.rank_in_group, get_parallel().tp_group.world_size
        self._spans: list[Span] = []
        # By sequence: each token's index in the pool, in this pass.
        self._indices: dict[int, torch.Tensor] = {}
        # By layer and sequence: the indices that `swapped_slots` last saw.
        self._earlier: dict[tuple[int, int], torch.Tensor] = {}

    def follow(self, stack: ExitStack, names: Sequence[str], listener: Listener) -> None:
        numbers = {name: number for number, name in enumerate(names)}

        def forward(run: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
            self._begin_pass(batch, numbers)
            return run(batch, *args, **kwargs)

        def sample(choose: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
            listener.on_logits(output.next_token_logits)
            tokens = choose(output, *args, **kwargs)
            listener.on_tokens(tokens)
            return tokens

        self._earlier = {}
        wrap(stack, self._runner, "forward", forward)
        wrap(stack, self._runner, "sample", sample)

    def uncompile(self, stack: ExitStack) -> None:
        for name in ("decode_cuda_graph_runner", "prefill_cuda_graph_runner"):
            graphs = getattr(self._runner, name, None)
            if graphs is not None and graphs is not self._runner.eager_runner:
                stack.enter_context(substituted(vars(graphs), "can_run_graph", lambda *_, **__: False))

    def spans(self) -> list[Span]:
        return self._spans

    def is_attention(self, module: Any) -> bool:
        return isinstance(module, RadixAttention)

    def storage(self, attention: Any) -> CacheStorage:
        stored = self._runner.kv_cache_dtype
        if stored == self.dtype:
            return CacheStorage()
        scales = attention.k_scale_float or 1.0, attention.v_scale_float or 1.0
        return cache_storage(format_of(stored), attention.head_dim, scales, stored)

    def pages(self, attention: Any, span: Span) -> Pages | None:
        pool, layer, slots = self._runner.token_to_kv_pool, attention.layer_id, self._indices[span.sequence]
        if type(pool).__name__ not in (*_PLAIN_POOLS, _WINDOW_POOL):
            return None
        if type(pool).__name__ == _WINDOW_POOL and pool.layers_mapping[layer][1]:
            slots = pool.translate_loc_from_full_to_swa(slots)
        cache = pool.get_key_buffer(layer), pool.get_value_buffer(layer)
        return Pages(cache, slots.cpu().numpy(), 1, self.storage(attention))

    def window(self, attention: Any) -> int | None:
        """SGLang does not count the token itself."""
        return attention.sliding_window_size + 1 if attention.sliding_window_size > 0 else None

    def whole_output(self, arguments: Sequence[Any], output: Any) -> Any:
        streams = (getattr(argument, "residual_stream", None) for argument in arguments)
        stream = next((stream for stream in streams if stream is not None), None)
        if stream is None:
            return output
        try:
            return stream.snapshot(output[0] if isinstance(output, tuple) else output)
        except NotImplementedError:  # the layer leaves more than a sum to the next
            return None

    def is_partial_sum(self, module: Any) -> bool:
        """Whether a mixture of experts adds up its ranks goes by the model."""
        return super().is_partial_sum(module) or (self.ranks > 1 and hasattr(module, "experts"))

    def swapped_slots(self, attention: Any, span: Span) -> bool:
        """The radix tree keeps one copy of a prefix, and frees any other that was computed meanwhile."""
        key, now = (attention.layer_id, span.sequence), self._indices[span.sequence]
        before, self._earlier[key] = self._earlier.get(key, now), now
        shared = min(len(before), len(now))
        return not torch.equal(before[:shared], now[:shared])

    def _begin_pass(self, batch: Any, numbers: dict[str, int]) -> None:
        ends = np.array(batch.seq_lens.tolist())
        lengths = np.array(batch.extend_seq_lens_cpu if batch.forward_mode.is_extend() else [1] * len(ends))
        self._spans = spans_of(map(numbers.get, batch.rids), ends - lengths, lengths)
        table, entries = self._runner.req_to_token_pool.req_to_token, batch.req_pool_indices.tolist()
        self._indices = {
            span.sequence: table[entries[span.index], : ends[span.index]].to(torch.long, copy=True)
            for span in self._spans
        }
