"""The `jax` engine: a checkpoint on the built-in decoder."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from bisect_hooks.core import names
from bisect_hooks.core.arithmetic import approximation_on
from bisect_hooks.core.audit import named
from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.model_files import generation_to_obey
from bisect_hooks.core.settings import Settings, family, first_given, tokenizer_path
from bisect_hooks.core.source import source_of
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Origin, Request, Tokens, Watch, Weight
from bisect_hooks.core.user_code import load_function
from bisect_hooks.decoder import cache, model
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.engines.jax import ranks
from bisect_hooks.engines.jax.network import Formats
from bisect_hooks.engines.jax.passes import DEFAULT_CHUNK, Generation, Model
from bisect_hooks.engines.jax.weights import Parameters
from bisect_hooks.text import load_tokenizer

_USUAL_PREFIXES = ("model", "transformer", "language_model")
_MAKERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(names.NORMS, model.norm),
    **dict.fromkeys(names.LINEARS, model.linear),
    **dict.fromkeys(names.CACHES, cache.write),
    "q_rope": model.rotate,
    "k_rope": model.rotate,
    "attn": model.attention,
    "act": model.activate,
    "out": model.layer,
    "embed": model.embed,
    "logits": model.logits,
}


def load(settings: Settings) -> Engine:
    return Decoder(settings)


class Decoder(Engine):
    def __init__(self, settings: Settings) -> None:
        if key := first_given(settings, "names", "engine_args."):
            raise Refusal(f"The jax engine has no use for {key}. Set it for the other side only.")
        checkpoint = Checkpoint(Path(settings["model"]), family(settings, "config."))
        spec = checkpoint.spec
        if settings.get("attention") == "sdpa" and spec.attn_softcap:
            raise Refusal("attention=sdpa cannot apply this model's soft cap. Use attention=default.")
        self._tokenizer = load_tokenizer(tokenizer_path(settings))
        ranks.join(settings)
        self.rank, self.ranks = jax.process_index(), jax.process_count()
        self._parameters = Parameters(checkpoint, settings)
        formats, generation = _formats(settings, len(spec.layers)), generation_to_obey(checkpoint.folder)
        self._model = Model(spec, self._parameters.arrays, formats, settings, generation)
        self._asked = dict(generation)
        self._patch = load_function(settings["patch"]) if "patch" in settings else None
        self._loaded = {layer: dict(arrays) for layer, arrays in self._parameters.arrays.items()}
        self._patch_acted = False
        self._apply_patch()
        self._description = self._describe(checkpoint, settings)

    def describe(self) -> Description:
        if self._patch is None or self._patch_acted:
            return self._description
        message = (
            "The patch replaced no weight and no tensor. A tap is (name, x), with names like layers.3.attn."
        )
        return replace(self._description, notes=(*self._description.notes, Note("patch", message)))

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return self._parameters.weights(layer)

    def exchange(self, word: str) -> Sequence[str]:
        return ranks.exchange(word) if self.ranks > 1 else [word]

    def close(self) -> None:
        if self.ranks > 1:  # waits for the others, which abort if the coordinator ends before them
            jax.distributed.shutdown()

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        patch = self._apply_patch()
        with jax.default_matmul_precision("highest"):
            return [Generation(self._model, patch, request, watch, tap).run() for request in requests]

    def _apply_patch(self) -> Callable[..., Any] | None:
        """Anew for every run, on the weights as loaded, so that a tap's own state starts afresh too."""
        if self._patch is None:
            return None
        self._model.weights.update({layer: dict(arrays) for layer, arrays in self._loaded.items()})
        self._model.generation.clear()
        self._model.generation.update(self._asked)
        try:
            tap = self._patch(self._model) if inspect.signature(self._patch).parameters else self._patch()
        except AttributeError as error:
            if error.obj is not self._model:
                raise
            raise Refusal(
                f"The patch wants `{error.name}`, which the jax engine's model lacks. "
                "If it is written for a transformers model, add -s engine=torch."
            ) from None
        if tap is not None and not callable(tap):
            raise Refusal("A jax patch must return a tap, a function (name, x) -> x, or None.")
        self._patch_acted = self._model.generation != self._asked or any(
            self._model.weights[layer].get(name) is not array
            for layer, arrays in self._loaded.items()
            for name, array in arrays.items()
        )

        def noting(name: str, x: Any) -> Any:
            result = tap(name, x)
            self._patch_acted |= result is not x
            return result

        return noting if tap else None

    def _describe(self, checkpoint: Checkpoint, settings: Settings) -> Description:
        spec, mesh, formats = checkpoint.spec, self._parameters.mesh, self._model.formats[None]
        device = jax.devices()[0] if mesh is None else mesh.devices.flat[0]
        limits = [settings.get("cache_length"), spec.context if spec.learned_positions else None]
        sites: list[tuple[int | None, str]] = [(None, tensor) for tensor in names.OUTSIDE]
        sites += [(layer, tensor) for layer in range(len(spec.layers)) for tensor in names.IN_LAYER]
        sources = {tensor: source_of(maker) for tensor, maker in _MAKERS.items()}
        return Description(
            engine="jax",
            spec=spec,
            dtype=formats.dtype,
            exact_scores=formats.attention != "eager",
            device="cpu" if device.platform == "cpu" else device.device_kind,
            approximation=approximation_on(device.device_kind),
            versions={"jax": jax.__version__},
            settings={
                "dtype": formats.dtype,
                "norm_dtype": formats.norm_dtype,
                "attention": formats.attention,
            },
            origins={
                names.label(layer, tensor): Origin(names.label(layer, tensor), sources[tensor])
                for layer, tensor in sites
            },
            max_prompt=settings.get("prefill_length"),
            stop_ids=checkpoint.stop_ids() or (),
            generation=self._model.generation,
            notes=tuple(_notes(checkpoint)),
            max_length=min(filter(None, limits), default=None),
            borders={"chunk": settings.get("prefill_chunk", DEFAULT_CHUNK)},
            patchable=self.ranks == 1,
        )


def _notes(checkpoint: Checkpoint) -> Iterator[Note]:
    if odd := [word for word in checkpoint.prefix.split(".")[:-1] if word not in _USUAL_PREFIXES]:
        message = (
            f"The weights are named {checkpoint.prefix}*. The jax engine found them all the same, "
            f"but other engines will not unless `{odd[0]}.` is taken out of the names."
        )
        yield Note("weights", message)
    if unused := checkpoint.unused():
        yield Note("weights", f"The jax engine has no use for these tensors of the model: {named(unused)}.")


def _formats(settings: Settings, layers: int) -> dict[int | None, Formats]:
    patterns = settings.get("keep_float32", "").replace(",", " ").split()
    tensors: dict[int | None, Sequence[str]] = {None: names.OUTSIDE}
    tensors.update(dict.fromkeys(range(layers), names.IN_LAYER))
    for pattern in patterns:
        if not any(names.matches([pattern], layer, name) for layer in tensors for name in tensors[layer]):
            raise Refusal(f"keep_float32: no operation is named {pattern}. Write it as 3.attn_norm or *.out.")
    return {
        layer: Formats(
            settings.get("dtype", "float32"),
            settings.get("norm_dtype", "float32"),
            settings.get("attention", "default"),
            frozenset(name for name in tensors[layer] if names.matches(patterns, layer, name)),
        )
        for layer in tensors
    }
