"""Requests through prefill, insert and generate, on one decode state, as a server would run them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import in_order
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Request, Site, Tokens, Watch
from bisect_hooks.engines.maxtext.cache import CacheReader, bucket
from bisect_hooks.engines.maxtext.capture import in_sequence
from bisect_hooks.engines.maxtext.layout import Layout
from bisect_hooks.engines.maxtext.programs import Seen, State, Unwatched

# What a scan of a long prompt needs, so that it shares one compilation.
_ALWAYS_WHOLE = ("k_rope", "v", "out")


class Series:
    def __init__(
        self,
        engine: Any,
        program: Unwatched,
        caches: CacheReader,
        layout: Layout,
        formats: Mapping[str, str],
        watch: Watch,
        tap: Tap,
    ) -> None:
        self._engine, self._program, self._caches, self._layout = engine, program, caches, layout
        self._formats, self._watch, self._tap = formats, watch, tap
        self._state: State = self._replicated(engine.init_decode_state())

    def run(self, request: Request) -> list[Tokens]:
        self._check_fit(request)
        slots = range(len(request.sequences))
        chosen = [[self._prefill(request, slot)] for slot in slots]
        for step in range(1, request.steps):
            if request.forced:
                tokens = np.array(self._state["tokens"])
                tokens[slots, 0] = [forced[step - 1] for forced in request.forced]
                self._state["tokens"] = tokens
            self._state, seen = self._program.generate(self._replicated(self._state))
            seen, logits, tokens = jax.device_get((seen, self._state["logits"], self._state["tokens"]))
            for slot in slots:
                site = Site(request.index, slot, step, None, "logits")
                position = np.array([len(request.sequences[slot]) - 1 + step])
                self._offer_seen(site, seen, slot, position)
                self._offer(site, position, logits[slot])
                self._offer_caches(site, len(request.sequences[slot]))
                chosen[slot].append(int(tokens[slot, 0]))
        return [tuple(tokens) for tokens in chosen]

    def _prefill(self, request: Request, slot: int) -> int:
        prompt, config, watch = request.sequences[slot], self._layout.config, self._watch
        length = len(prompt)
        # A cache-free pass is a prefill alone, of all the tokens so far, and may be longer than any prompt.
        fits = length <= config.max_prefill_predict_length
        tokens = np.zeros(config.max_prefill_predict_length if fits else config.max_target_length, np.int32)
        tokens[:length] = prompt
        wanted = range(length) if watch.positions is None else (*watch.positions, length - 1)
        positions = np.unique([position for position in wanted if position < length])
        rows = np.pad(positions, (0, bucket(len(positions), len(tokens)) - len(positions))).astype(np.int32)
        whole = frozenset((*_ALWAYS_WHOLE, *watch.whole, *watch.sketch))

        prefix, seen = self._program.prefill(tokens, length, slot, rows, whole)
        site = Site(request.index, slot, 0, None, "logits")
        self._offer_seen(site, jax.device_get(seen), 0, positions, whole)
        self._offer(site, np.array([length - 1]), np.array(prefix["logits"])[0])
        token = int(np.array(prefix["tokens"])[0, 0])
        if fits:
            self._state = self._engine.insert(prefix, self._replicated(self._state), slot)
            self._offer_caches(site, length)
        return token

    def _replicated(self, state: State) -> State:
        """Its small arrays, placed alike at every step: any other placement would be compiled anew."""
        small = {key: value for key, value in state.items() if key != "cache"}
        return state | jax.device_put(small, self._engine.replicated_sharding)

    def _offer_seen(
        self, site: Site, seen: Seen, row: int, positions: np.ndarray, whole: Collection[str] = ()
    ) -> None:
        outside, layers = seen[0], list(in_sequence(seen[1]))
        if len(layers) != len(self._layout.spec.layers):
            layers = []  # their numbers would be a guess
        for layer, tensors in ((None, outside), *enumerate(layers)):
            for name in in_order(tensors):
                places = np.arange(positions[-1] + 1) if name in whole else positions
                self._offer(
                    site._replace(layer=layer, tensor=name), places, tensors[name][row, : len(places)]
                )

    def _offer_caches(self, site: Site, prompt: int) -> None:
        if self._watch.wants_a_cache:
            for layer, name, positions, rows in self._caches.read(
                self._state["cache"], site.sequence, prompt, site.step
            ):
                self._offer(site._replace(layer=layer, tensor=name), positions, rows)

    def _offer(self, site: Site, positions: np.ndarray, rows: np.ndarray) -> None:
        if self._watch.wants(site.layer, site.tensor):
            format = self._formats.get(site.tensor, self._layout.config.dtype.name)
            self._tap(site, positions, self._layout.ours(site.tensor, rows), format)

    def _check_fit(self, request: Request) -> None:
        config, longest = self._layout.config, max(map(len, request.sequences))
        padded = config.max_prefill_predict_length
        if longest > padded and request.steps > 1:
            raise Refusal(
                f"The prompt has {longest} tokens, more than max_prefill_predict_length={padded}. Raise that, "
                "and max_target_length with it."
            )
        if request.steps - 1 > config.max_target_length - padded:
            raise Refusal(
                f"{request.steps} steps after max_prefill_predict_length={padded} need a max_target_length of "
                f"{padded + request.steps - 1} or more. Raise it, or lower --steps."
            )
        if len(request.sequences) > (slots := len(self._state["tokens"])):
            raise Refusal(
                f"A batch of {len(request.sequences)} does not fit the {slots} that MaxText decodes at once. "
                "Raise per_device_batch_size."
            )
