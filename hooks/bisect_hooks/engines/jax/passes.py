"""Prefill and decode for one request, on a real cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import CACHES, IN_LAYER, label
from bisect_hooks.core.sampling import process
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.tap import HOST, Tap
from bisect_hooks.core.types import Request, Site, Tokens, Watch
from bisect_hooks.decoder import cache, rope
from bisect_hooks.engines.jax import network
from bisect_hooks.engines.jax.arrays import JAX, Joined, Unpadded
from bisect_hooks.engines.jax.ranks import held, whole

DEFAULT_CHUNK = 512  # bounds the memory of attention, and lets every long prompt share one compilation


class Name(str):
    """What a patch's tap is told: `layers.3.attn`, with its parts as attributes."""

    layer: int | None
    tensor: str
    step: int
    positions: np.ndarray  # [batch, row] of this pass; -1 is padding


@dataclass(frozen=True)
class Model:
    """The loaded model, as a patch receives it. `weights[layer][name]` may be replaced."""

    spec: Spec
    weights: dict[int | None, dict[str, Any]]
    formats: dict[int | None, network.Formats]
    settings: Settings
    generation: dict[str, Any] = field(default_factory=dict)  # the checkpoint's, by `sampling.in_effect`


class Generation:
    def __init__(
        self, model: Model, patch: Callable[[Name, Any], Any] | None, request: Request, watch: Watch, tap: Tap
    ) -> None:
        self._model, self._patch, self._request, self._watch, self._tap = model, patch, request, watch, tap
        spec, settings = model.spec, model.settings
        longest = max(map(len, request.sequences))
        if longest > settings.get("prefill_length", longest):
            raise Refusal(f"The prompt has {longest} tokens, more than prefill_length. Raise prefill_length.")
        slots = settings.get("cache_length", _round_up(longest + request.steps, 64))
        self._cache_dtype = settings.get("cache_dtype", settings.get("dtype", "float32"))
        shape = len(request.sequences), slots, spec.kv_heads, spec.head_dim, self._cache_dtype
        self._caches = [(cache.empty(*shape), cache.empty(*shape)) for _ in spec.layers]
        self._wanted = [
            frozenset(name for name in IN_LAYER if name not in CACHES and watch.wants(index, name))
            for index in range(len(spec.layers))
        ]
        self._step = 0

    def run(self) -> list[Tokens]:
        request = self._request
        sequences, chosen = [list(prompt) for prompt in request.sequences], []
        for step in range(request.steps):
            self._step = step
            rows = zip(self._next_logits(sequences), sequences)
            chosen.append(
                [
                    int(process(logits, before, step, self._model.generation).argmax())
                    for logits, before in rows
                ]
            )
            for index, sequence in enumerate(sequences):
                sequence.append(request.forced[index][step] if request.forced else chosen[-1][index])
        return list(zip(*chosen))

    def _next_logits(self, sequences: Sequence[Sequence[int]]) -> np.ndarray:
        """One step, which gives [batch, token] on the host."""
        model, lengths = self._model, np.array([[len(sequence)] for sequence in sequences])
        if self._step == 0 or self._changes_frequencies(lengths):
            last = self._prefill(sequences, lengths)
        else:
            newest = np.array([sequence[-1:] for sequence in sequences])
            last = self._forward(newest, lengths - 1, lengths)
        logits = network.logits(model.formats[None], model.spec, model.weights[None], last)
        logits = self._pass(None, lengths - 1, "logits", logits)
        self._offer_caches(lengths)
        return widen(HOST.take(whole(logits), None))[:, 0]

    def _changes_frequencies(self, lengths: np.ndarray) -> bool:
        """LongRoPE turns every key anew once a sequence passes the original context, so the cache is refilled."""
        ropes = {layer.rope for layer in self._model.spec.layers}
        return any(r and r.kind == "longrope" and r.original_context + 1 in lengths for r in ropes)

    def _prefill(self, sequences: Sequence[Sequence[int]], lengths: np.ndarray) -> Any:
        """Returns each sequence's last row after the final norm, [batch, 1, hidden]."""
        settings, longest = self._model.settings, int(lengths.max())
        padded = max(settings.get("prefill_length", 0), longest)
        bucket = padded if "prefill_length" in settings else max(1 << (longest - 1).bit_length(), 16)
        chunk = settings.get("prefill_chunk", min(bucket, DEFAULT_CHUNK))
        padded = _round_up(padded, chunk)
        tokens = np.array([[*sequence, *[0] * (padded - len(sequence))] for sequence in sequences])
        positions = np.where(np.arange(padded) < lengths, np.arange(padded), -1)
        last = {}
        for start in range(0, padded, chunk):
            x = self._forward(tokens[:, start : start + chunk], positions[:, start : start + chunk], lengths)
            for index, row in enumerate(lengths[:, 0] - 1 - start):
                if 0 <= row < chunk:
                    last[index] = whole(x)[index, row : row + 1]
        return np.stack([last[index] for index in range(len(sequences))])

    def _forward(self, tokens: np.ndarray, positions: np.ndarray, lengths: np.ndarray) -> Any:
        spec, weights, formats = self._model.spec, self._model.weights, self._model.formats
        turns = {
            kind: kind and jax.device_put(rope.rotation(kind, rope.angles(kind, positions, lengths)))
            for kind in {layer.rope for layer in spec.layers}
        }
        places = jax.device_put(positions.astype(np.int32))
        x = self._pass(
            None, positions, "embed", network.embed(formats[None], spec, weights[None], tokens, places)
        )
        decodes_alone = self._step > 0 and tokens.shape[1] == 1 and jax.process_count() == 1
        newest = []  # of each layer. They are fetched at the end, so that the device need not wait
        for index, kind in enumerate(spec.layers):
            inputs = weights[index], x, self._caches[index], places, turns[kind.rope]
            if self._patch or self._tap.replaces:
                # Operation by operation: these taps are Python, and differ from layer to layer.
                tap = functools.partial(self._pass, index, positions)
                x, self._caches[index] = network.layer(formats[index], spec, index, tap, *inputs)
            else:
                joined = decodes_alone and bool(self._wanted[index])
                x, self._caches[index], seen = self._jitted(index, joined)(*inputs)
                if joined:
                    newest.append((index, seen))
                    continue
                for name in IN_LAYER:
                    if name in seen:
                        self._pass(index, positions, name, seen[name])
        for index, seen in newest:
            self._offer_newest(index, positions, seen)
        x = network.norm(formats[None], spec, weights[None], "final_norm", x)
        return self._pass(None, positions, "final_norm", x)

    def _jitted(self, layer: int, joined: bool) -> Callable[..., Any]:
        spec = self._model.spec
        first_alike = spec.layers.index(spec.layers[layer])
        return network.jitted_layer(
            self._model.formats[layer], spec, first_alike, self._wanted[layer], joined
        )

    def _offer_newest(self, layer: int, positions: np.ndarray, seen: Joined) -> None:
        formats = self._model.formats[layer]
        for tensor, batch in seen.on_host().items():
            format = formats.narrowest(tensor)
            for sequence in range(len(positions)):
                site = Site(self._request.index, sequence, self._step, layer, tensor)
                self._tap(site, positions[sequence], batch[sequence], format)

    def _pass(self, layer: int | None, positions: np.ndarray, tensor: str, x: Any) -> Any:
        """Through the patch, and then the tap, which so sees what really flows on."""
        if self._patch:
            name = Name(label(layer, tensor))
            name.layer, name.tensor, name.step, name.positions = layer, tensor, self._step, positions
            patched = self._patch(name, x)
            if getattr(patched, "shape", None) != x.shape:
                raise Refusal(f"The patch's tap must return an array of the shape {x.shape} for {name}.")
            x = x if patched is x else jnp.asarray(patched, x.dtype)
        if tensor in CACHES or not (self._tap.replaces or self._watch.wants(layer, tensor)):
            return x
        format = self._model.formats[layer].narrowest(tensor)
        offers = [
            (Site(self._request.index, sequence, self._step, layer, tensor), places[places >= 0])
            for sequence, places in enumerate(positions)
            if places.max() >= 0
        ]
        if jax.process_count() == 1 and not self._tap.replaces:
            for site, places in offers:
                self._tap(site, places, Unpadded(x, site.sequence, len(places)), format, JAX)
            return x
        # Sketches and log-probabilities are made of whole rows.
        for host, shard in held(x, gather=tensor == "logits" or tensor in self._watch.sketch):
            for site, places in offers:
                if rows := self._tap(site, places, host[site.sequence, : len(places)], format, shard=shard):
                    host = host.copy()
                    host[site.sequence, rows.positions - places[0]] = rows.values
                    x = jnp.asarray(host)
        return x

    def _offer_caches(self, lengths: np.ndarray) -> None:
        format = f"int8/{self._model.spec.head_dim}" if self._cache_dtype == "int8" else self._cache_dtype
        for layer, both in enumerate(self._caches):
            for tensor, slots in zip(CACHES, both):
                for host, shard in held(cache.read(slots)) if self._watch.wants(layer, tensor) else ():
                    for sequence, (length,) in enumerate(lengths):
                        site = Site(self._request.index, sequence, self._step, layer, tensor)
                        self._tap(site, np.arange(length), host[sequence, :length], format, shard=shard)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
