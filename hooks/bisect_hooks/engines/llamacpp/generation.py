"""One request through llama_decode, the way llama.cpp's own programs drive it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import CACHES, STATES
from bisect_hooks.core.sampling import process
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Request, Site, Tokens, Watch
from bisect_hooks.engines.llamacpp.cache import SMALLEST_ROTATION, read_cache, unrotate
from bisect_hooks.engines.llamacpp.graph import Graph, Reading
from bisect_hooks.engines.llamacpp.model import Model
from bisect_hooks.engines.llamacpp.numbers import format_of
from bisect_hooks.engines.llamacpp.projector import Chunk
from bisect_hooks.engines.llamacpp.weights import Conventions


class Slot(NamedTuple):
    """One token of a batch."""

    sequence: int
    position: int
    token: int
    output: bool  # its logits are asked for


_SEQUENCE, _POSITION, _, _OUTPUT = range(len(Slot._fields))  # the columns of an array of slots


class Generation:
    def __init__(
        self, model: Model, context: int, graph: Graph, formats: Mapping[str, str], watch: Watch, tap: Tap
    ) -> None:
        self._model, self._library, self._context, self._graph = model, model.library, context, graph
        self._formats, self._watch, self._tap = formats, watch, tap
        self._conventions = Conventions(model.file, model.spec)
        self.cache_unreadable = False

    def run(self, request: Request, images: Mapping[int, Chunk]) -> list[Tokens]:
        """`images` are by their first position. A request with any has one sequence."""
        library = self._library
        library.llama_memory_clear(library.llama_get_memory(self._context), False)
        chosen: list[list[int]] = [[] for _ in request.sequences]
        slots = [
            Slot(sequence, position, token, position == len(prompt) - 1)
            for sequence, prompt in enumerate(request.sequences)
            for position, token in enumerate(prompt)
        ]
        fed = request.forced or chosen
        for step in range(request.steps):
            site = Site(request.index, 0, step, None, "logits")
            for part, image in self._batches(slots, {} if step else images):
                for slot, logits in self._decode(site, part, image):
                    self._tap(site._replace(sequence=slot.sequence), np.array([slot.position]), logits[None])
                    before = [*request.sequences[slot.sequence], *fed[slot.sequence][:step]]
                    scores = process(logits, before, step, self._model.generation or {})
                    chosen[slot.sequence].append(int(scores.argmax()))
            for sequence in range(len(chosen)):
                self._offer_cache(site._replace(sequence=sequence))
            slots = [Slot(n, len(p) + step, fed[n][step], True) for n, p in enumerate(request.sequences)]
        return [tuple(tokens) for tokens in chosen]

    def _batches(
        self, slots: Sequence[Slot], images: Mapping[int, Chunk]
    ) -> Iterator[tuple[Sequence[Slot], Chunk | None]]:
        """As libmtmd's helper has it, the text between images and each image are batches of their own."""
        size, start = self._library.llama_n_batch(self._context), 0
        while start < len(slots):
            if (image := images.get(start)) is None:
                stop = min([start + size, *(first for first in images if first > start)])
                yield slots[start:stop], None
            else:
                stop, most = start + len(image.embeddings), self._library.llama_n_ubatch(self._context)
                if not image.causal and stop - start > most:
                    raise Refusal(f"An image's {stop - start:,} tokens must be one pass. Raise n_ubatch.")
                for at in range(start, stop, most):
                    rows = image.embeddings[at - start :][:most]
                    yield slots[at : at + len(rows)], replace(image, embeddings=rows)
            start = stop

    def _decode(
        self, site: Site, slots: Sequence[Slot], image: Chunk | None
    ) -> list[tuple[Slot, np.ndarray]]:
        library = self._library
        batch = library.llama_batch_init(len(slots), image.embeddings.shape[1] if image else 0, 1)
        batch.n_tokens = len(slots)
        if image:
            ctypes.memmove(batch.embd, image.embeddings.ctypes.data, image.embeddings.nbytes)
        for index, slot in enumerate(slots):
            if not image:
                batch.token[index] = slot.token
            batch.pos[index], batch.logits[index] = slot.position, slot.output
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, slot.sequence
        offer = functools.partial(self._offer, site, np.array(slots))
        self._graph.listen(self._watch, offer, len(slots) if image else 0)
        both_ways = image is not None and not image.causal
        if both_ways:
            library.llama_set_causal_attn(self._context, False)
        status = library.llama_decode(self._context, batch)
        if both_ways:
            library.llama_set_causal_attn(self._context, True)
        library.llama_batch_free(batch)
        if self._graph.failure:
            raise self._graph.failure
        if status == 1:
            raise Refusal("llama.cpp found no room in its cache. Raise n_ctx, or leave it out.")
        if status:
            raise Refusal(f"llama_decode failed: {library.complaint()}. Try the default settings.")
        outputs = [(index, slot) for index, slot in enumerate(slots) if slot.output]
        return [(slot, self._logits(index)) for index, slot in outputs]

    def _logits(self, index: int) -> np.ndarray:
        row = self._library.llama_get_logits_ith(self._context, index)
        if not row:
            raise Refusal("This model gives no logits. Name a GGUF of a model that generates text.")
        return np.ctypeslib.as_array(row, (self._model.spec.vocab,)).copy()

    def _offer(
        self, site: Site, slots: np.ndarray, reading: Reading, values: np.ndarray, tokens: range
    ) -> None:
        slots = slots[tokens.start : tokens.stop]
        if reading.tensor in STATES:  # only what the step leaves behind
            last = slots[-1:]
            slots = last[last[:, _OUTPUT] == 1]
        if len(values) != len(slots):  # after its attention, the last layer keeps only the rows with logits
            slots = slots[slots[:, _OUTPUT] == 1]
        if len(values) != len(slots):
            return
        for sequence in np.unique(slots[:, _SEQUENCE]).tolist():
            rows = slots[:, _SEQUENCE] == sequence
            at = site._replace(sequence=sequence, layer=reading.layer, tensor=reading.tensor)
            self._tap(
                at, slots[rows, _POSITION], values[rows], self._formats.get(reading.tensor, reading.format)
            )

    def _offer_cache(self, site: Site) -> None:
        model, spec = self._model, self._model.spec
        wanted = any(self._watch.wants(layer, cache) for layer in range(len(spec.layers)) for cache in CACHES)
        if not wanted or spec.unsupported:
            return
        entries = read_cache(self._library, self._context, site.sequence, spec, model.cache_types)
        self.cache_unreadable |= entries is None
        for entry in entries or ():
            if not self._watch.wants(entry.layer, entry.tensor):
                continue
            values = entry.values
            if entry.rotation:
                values = unrotate(values, entry.rotation)
            elif entry.tensor in model.rotated:  # keys by the largest power of two that divides a head
                size = spec.head_dim & -spec.head_dim if entry.tensor == "k_cache" else SMALLEST_ROTATION
                values = unrotate(values, size)
            for tensor, part in self._conventions.undo(entry.tensor, values, 1):
                at = site._replace(layer=entry.layer, tensor=tensor)
                self._tap(at, entry.positions, part, format_of(entry.type))
