"""The `llamacpp` engine: a GGUF on the user's own libllama."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bisect_hooks.core.engine import (
    Composite,
    Engine,
    Tokenizer,
    Written,
    composite_of,
    is_composite,
    media_of,
    not_taken,
)
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.processed import Processed, digests_of
from bisect_hooks.core.releases import newer_than_tested
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.towers import offer_input
from bisect_hooks.core.types import Description, Note, Request, Tokens, Watch, Weight
from bisect_hooks.engines.llamacpp.generation import Generation
from bisect_hooks.engines.llamacpp.graph import Graph
from bisect_hooks.engines.llamacpp.library import Library
from bisect_hooks.engines.llamacpp.locate import locate
from bisect_hooks.engines.llamacpp.model import Model
from bisect_hooks.engines.llamacpp.numbers import format_of, input_format_of
from bisect_hooks.engines.llamacpp.projector import Chunk, Projector, pixels_of, placed
from bisect_hooks.engines.llamacpp.tokenizer import LlamaTokenizer
from bisect_hooks.engines.llamacpp.weights import operations_of, read_weights
from bisect_hooks.text import load_tokenizer

_UNREAD_CACHE = Note(
    "cache", "This build of llama.cpp saves its KV cache in an unknown form, so it was not read."
)
_PENALTY = Note(
    "sampling",
    "Ollama's repeat_penalty was applied to all earlier tokens, not to the last repeat_last_n alone.",
)
_NO_TOKEN = -1  # stands for an embedding of an image, of which only the number can be compared
_NEWEST_GGML = "1.0.0"  # in llama-cpp-python 0.3.38
_CHECKED = "its parameters, batches and tensors have the layouts that are used here"


def load(settings: Settings) -> Engine:
    if settings.get("dtype", "float32") != "float32":
        raise Refusal(
            "llama.cpp has no dtype: the file sets the weights' types. Set it for the other side only."
        )
    return LlamaCpp(_library(locate(settings.get("library"))), settings)


# llama.cpp keeps a pointer to the Library's logger for as long as the process lives.
_library = functools.cache(Library)


class LlamaCpp(Engine):
    def __init__(self, library: Library, settings: Settings) -> None:
        self._library, self._settings = library, settings
        self._model = model = Model(library, settings)
        self._graph = Graph(library, model.file, model.spec, settings.get("names", {}))
        self._projector: Projector | None = None
        if "mmproj" in settings:
            self._projector = Projector(library, model, Path(settings["mmproj"]), settings.get("flash_attn"))
            self.takes = ("image",)
        self._notes = list(self._first_notes())
        self._operations = operations_of(model.file, model.spec)
        self._tokenizer: Tokenizer | None = None
        self._stop_ids: Tokens | None = None
        if library.llama_vocab_type(model.vocab):
            self._tokenizer = LlamaTokenizer(
                library, model.handle, settings.get("keep_template_bos", False), model.ollama
            )
            ids = range(model.spec.vocab)
            self._stop_ids = tuple(id for id in ids if library.llama_vocab_is_eog(model.vocab, id)) or None
        if "tokenizer" in settings:
            self._tokenizer = load_tokenizer(Path(settings["tokenizer"]))

    def describe(self) -> Description:
        model, settings = self._model, self._settings
        limits = [model.setting("n_ctx", None), model.spec.context if model.spec.learned_positions else None]
        # A GPU's kernels may multiply and sum in float16, whatever the types of their tensors. Its norms never do.
        inside = "float16" if model.gpu else "float32"
        unseen = [self._formats()["attn"], *map(format_of, model.cache_types)]
        return Description(
            engine="llamacpp",
            spec=model.spec,
            matmul=inside,
            accumulate=inside,
            norm_accumulate="float32",
            attention_accumulate="float32" if settings.get("flash_attn") is False else "float16",
            attention_inputs=coarsest(unseen),
            narrowest=coarsest(unseen),
            generation=model.generation,
            operations=self._operations,
            device=model.gpu or "cpu",
            versions={"ggml": self._library.version()},
            origins=self._graph.origins,
            stop_ids=self._stop_ids,
            max_length=min(filter(None, limits), default=None),
            borders={"chunk": min(settings.get("n_ubatch", 512), model.setting("n_batch", 2048))},
            notes=tuple(self._notes),
            tower_format=self._projector.format if self._projector else None,
            own_resampling=True,
            disturbed=bool(model.gpu),  # reading a node stops a GPU backend from fusing it with the next
        )

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def encode(self, prompt: Written) -> Tokens:
        if is_composite(prompt):
            self._projector_for(prompt)
            raise Refusal("llama.cpp has no token ids for an image. Make the other side engine=torch.")
        return super().encode(prompt)

    def process(self, prompt: Composite, changes: Mapping[str, Any]) -> Processed | None:
        if changes:  # libmtmd has no settings to change
            return None
        chunks = self._chunks(prompt)
        pixels, count = pixels_of(chunks), sum(len(chunk.embeddings) for chunk in chunks)
        return Processed(
            (_NO_TOKEN,) * count,
            pixels,
            digests_of(pixels),
            placeholders=(_NO_TOKEN,),
            maker=f"libmtmd {self._library.version()}",
        )

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        model = self._model
        return read_weights(model.file, model.spec, layer, bool(model.gpu))

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        model = self._model
        sequences = max(len(request.sequences) for request in requests)
        if sequences > 1 and model.recurrent:
            raise Refusal("A recurrent model cannot be watched in a batch. Give each prompt by itself.")
        cells = max(sum(len(prompt) + request.steps for prompt in request.sequences) for request in requests)
        images = [self._images_of(request, tap) for request in requests]
        with model.context(cells, sequences, None if watch.blind else self._graph.callback) as context:
            generation = Generation(model, context, self._graph, self._formats(), watch, tap)
            chosen = [generation.run(request, own) for request, own in zip(requests, images)]
        if generation.cache_unreadable and _UNREAD_CACHE not in self._notes:
            self._notes.append(_UNREAD_CACHE)
        return chosen

    def _projector_for(self, prompt: Composite) -> Projector:
        if self._projector is None and any(each["kind"] == "image" for each in prompt["media"]):
            raise Refusal("llama.cpp needs a projector file for an image. Name it with mmproj=FILE.")
        if refusal := not_taken(self, prompt):
            raise refusal
        assert self._projector is not None
        return self._projector

    def _chunks(self, prompt: Composite) -> list[Chunk]:
        return self._projector_for(prompt).chunks(media_of(prompt))

    def _images_of(self, request: Request, tap: Tap) -> dict[int, Chunk]:
        if not any(request.media) or (prompt := composite_of(request, 0)) is None:
            return {}
        chunks = self._chunks(prompt)
        for key, pixels in pixels_of(chunks).items():
            offer_input(tap, request.index, 0, key, pixels)
        return placed(chunks, request.sequences[0])

    def _first_notes(self) -> Iterator[Note]:
        library, model = self._library, self._model
        if library.version() != "unknown":  # only old builds do not tell
            yield from newer_than_tested("ggml", library.version(), _NEWEST_GGML, _CHECKED)
        if model.ollama and (unapplied := model.ollama.unapplied()):
            yield Note("settings", f"These parameters of Ollama's were not applied: {', '.join(unapplied)}.")
        if "repetition_penalty" in (model.generation or {}):
            yield _PENALTY

    def _formats(self) -> dict[str, str]:
        """Nodes are float32, but these are made in something narrower."""
        model = self._model
        # Queries and attention weights are rounded to suit the cache that they are multiplied with.
        rounded = [input_format_of(type, bool(model.gpu)) or "float32" for type in model.cache_types]
        if self._settings.get("flash_attn") is not False:
            rounded.append("float16")
        formats = {"attn": coarsest(rounded)}
        if model.spec.activation == "gelu_tanh":  # looked up in a table of float16
            formats["act"] = "float16"
        return formats
