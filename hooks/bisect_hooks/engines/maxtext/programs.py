"""MaxEngine's prefill and generate: as they are, or compiled again to return their inner tensors."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from bisect_hooks.engines.maxtext.capture import Capture, Layers, Tensors
from bisect_hooks.engines.maxtext.layout import Layout
from bisect_hooks.engines.maxtext.loading import Loaded

State = dict[str, Any]
Seen = tuple[Tensors, Layers]


class Unwatched:
    def __init__(self, loaded: Loaded) -> None:
        self._engine, self._params, self._rng = loaded.engine, loaded.params, jax.random.PRNGKey(0)

    def prefill(
        self, tokens: np.ndarray, length: int, slot: int, rows: np.ndarray, whole: Collection[str]
    ) -> tuple[State, Seen]:
        return _prefill(self._engine, self._params, tokens, length, slot, self._rng), ({}, [])

    def generate(self, state: State) -> tuple[State, Seen]:
        return self._engine.generate(self._params, state, rng=self._rng)[0], ({}, [])


class Watched(Unwatched):
    def __init__(self, loaded: Loaded, layout: Layout) -> None:
        super().__init__(loaded)
        self._modules = layout.modules
        self._prefill = jax.jit(self._traced_prefill, static_argnames="whole")
        self._generate = jax.jit(self._traced_generate, donate_argnames="state")

    def prefill(
        self, tokens: np.ndarray, length: int, slot: int, rows: np.ndarray, whole: Collection[str]
    ) -> tuple[State, Seen]:
        return self._prefill(self._params, tokens, length, slot, self._rng, rows, whole=whole)

    def generate(self, state: State) -> tuple[State, Seen]:
        return self._generate(self._params, state, self._rng)

    def _traced_prefill(
        self, params: Any, tokens: Any, length: Any, slot: Any, rng: Any, rows: Any, whole: Collection[str]
    ) -> tuple[State, Seen]:
        capture = Capture(self._modules, rows, whole)
        with capture.installed():
            return _prefill(self._opened(), params, tokens, length, slot, rng), capture.results

    def _traced_generate(self, params: Any, state: State, rng: Any) -> tuple[State, Seen]:
        capture = Capture(self._modules)
        with capture.installed():
            return self._opened().generate(params, state, rng=rng)[0], capture.results

    def _opened(self) -> Any:
        """A copy of the engine whose two programs are traced into ours, rather than compiled apart."""
        engine = copy.copy(self._engine)
        for name in ("_prefill_jit", "_generate_jit"):
            setattr(engine, name, functools.partial(getattr(type(engine), name).__wrapped__, engine))
        return engine


def _prefill(engine: Any, params: Any, tokens: Any, length: Any, slot: Any, rng: Any) -> State:
    return engine.prefill(params=params, padded_tokens=tokens, true_length=length, slot=slot, rng=rng)[0]
