"""Checks that the cache of an encoder's keys and values goes on holding what it was given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.tap import Tap
from bisect_hooks.core.towers import CROSS_CACHE, offer_rows, tower_site
from bisect_hooks.engines.torch.cache import keys_and_values
from bisect_hooks.engines.torch.state import substituted
from bisect_hooks.engines.torch.towers.watcher import Batch, TowerWatcher


class CrossCache:
    def __init__(self, watcher: TowerWatcher, tap: Tap, batch: Batch) -> None:
        self._watcher, self._tap, self._batch = watcher, tap, batch
        self._cache: Any = None
        self._written: dict[int, tuple[str, list[torch.Tensor]]] = {}  # by layer, with the path of the writer

    def before_pass(self, stack: ExitStack, arguments: Iterable[Any]) -> None:
        """`arguments` are the decoder's."""
        caches = (each.cross_attention_cache for each in arguments if hasattr(each, "cross_attention_cache"))
        cache = next(caches, None)
        if cache is not None and self._cache is None:
            self._cache = cache
            stack.enter_context(substituted(vars(cache), "update", partial(self._update, cache.update)))

    def check(self, step: int) -> None:
        """Before a step reads the cache. A change is offered once, as `core.towers.CROSS_CACHE` describes."""
        for layer, (path, written) in list(self._written.items()):
            for which, (due, held) in enumerate(zip(written, keys_and_values(self._cache, layer))):
                if isinstance(held, torch.Tensor) and not torch.equal(due, held.to(due.device)):
                    self._offer(f"{path}{CROSS_CACHE}", [step, layer, which], due, held.to(due.device))
                    del self._written[layer]
                    break

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        projections = [part for part in self._watcher.parts.values() if part.reads_encoder]
        if projections:
            layer = kwargs.get("layer_idx", values[2])
            self._written[layer] = projections[-1].caller, [part.clone() for part in values[:2]]
        return update(*args, **kwargs)

    def _offer(self, name: str, place: list[int], due: torch.Tensor, held: torch.Tensor) -> None:
        """Both are [sequence, head, position, channel]."""
        for sequence in range(len(due)):
            error = torch.inf
            if due.shape == held.shape:
                gaps = (held[sequence].float() - due[sequence].float()).norm(dim=(0, 2))
                error = float((gaps / due[sequence].float().norm(dim=(0, 2)).clamp(min=1e-30)).max())
            row = np.array([*place, due.shape[2], held.shape[2] if held.ndim == 4 else 0, error], np.float32)
            offer_rows(self._tap, tower_site(self._batch.request, sequence, name), row)
