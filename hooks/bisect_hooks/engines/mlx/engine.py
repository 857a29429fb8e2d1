"""The mlx engine: a model of mlx-lm, driven by its own `generate_step`.

mlx-lm prefills all but the last token, in chunks, and then runs that token alone. All of that is step 0.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from bisect_hooks.core.arithmetic import measured_matmul
from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.model_files import token_ids
from bisect_hooks.core.names import CACHES
from bisect_hooks.core.settings import Settings, family, nearest_key, tokenizer_path
from bisect_hooks.core.source import source_of
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Request, Rows, Site, Tokens, Watch, Weight
from bisect_hooks.core.user_code import load_function, patched
from bisect_hooks.engines.mlx.arrays import MLX, format_of
from bisect_hooks.engines.mlx.cache import (
    by_position,
    holds_state,
    is_readable,
    parts_of,
    read_cache,
    read_state,
)
from bisect_hooks.engines.mlx.hooks import Watcher
from bisect_hooks.engines.mlx.layout import find_layout, operations_of
from bisect_hooks.engines.mlx.loading import LIBRARY, load_model, spec_of
from bisect_hooks.engines.mlx.tokenizer import Wrapped, open_tokenizer
from bisect_hooks.engines.mlx.weights import read_weights
from bisect_hooks.modules.places import origins

_LOOP_KEYS = ("prefill_step_size", "max_kv_size", "kv_bits", "kv_group_size", "quantized_kv_start")
_OURS = ("prompt", "model", "max_tokens", "sampler", "logits_processors", "prompt_cache")
_UNBATCHED = Note(
    "batch", "The prompts of a batch ran one after another, not through mlx-lm's BatchGenerator."
)


def load(settings: Settings) -> Engine:
    options = _loop_options(settings)
    patch = load_function(settings["patch"]) if "patch" in settings else None
    model, config = load_model(settings)
    if patch is not None:
        model = patched(patch, model, mlx.nn.Module, "layers")
    return MlxEngine(model, config, options, settings)


def _loop_options(settings: Settings) -> dict[str, Any]:
    """The arguments of `generate_step`, with this release's defaults."""
    known = {k: p.default for k, p in inspect.signature(generate_step).parameters.items() if k not in _OURS}
    given = {key: settings[key] for key in _LOOP_KEYS if key in settings} | family(settings, "engine_args.")
    for key in given.keys() - known.keys():
        nearest = nearest_key(key, known)
        raise Refusal(f"The generation loop of {LIBRARY} takes no {key} from you. Did you mean {nearest}?")
    return {key: known[key] for key in _LOOP_KEYS} | given


class MlxEngine(Engine):
    def __init__(
        self, model: Any, config: dict[str, Any], options: dict[str, Any], settings: Settings
    ) -> None:
        self._model, self._options, self._settings = model, options, settings
        self._spec = spec_of(config)
        self._modules = dict(model.named_modules())
        paths = {id(module): path for path, module in self._modules.items()}
        layers = [paths[id(layer)] for layer in model.layers]
        self._every_module = self._spec is None or bool(self._spec.unsupported)
        self._places = find_layout(self._modules, layers, settings.get("names", {}), self._every_module)
        self._operations = tuple(operations_of(self._modules, layers, self._places))
        self._stop: int | list[int] | None = config.get("eos_token_id")
        self._description = self._describe()

    def describe(self) -> Description:
        return self._description

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        notes = self._description.notes
        if _UNBATCHED not in notes and any(len(request.sequences) > 1 for request in requests):
            self._description = replace(self._description, notes=(*notes, _UNBATCHED))
        return [[self._generate(r, n, watch, tap) for n in range(len(r.sequences))] for r in requests]

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return read_weights(self._modules, [p for p in self._places if p.layer == layer], self._spec)

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        path = tokenizer_path(self._settings)
        return open_tokenizer(path, self._settings.get("trust_remote_code", False), self._stop)

    def _new_cache(self) -> list[Any]:
        return make_prompt_cache(self._model, max_kv_size=self._options["max_kv_size"])

    def _generate(self, request: Request, sequence: int, watch: Watch, tap: Tap) -> Tokens:
        prompt, caches = request.sequences[sequence], self._new_cache()
        chosen: list[int] = []

        def offer(
            layer: int | None, tensor: str, positions: np.ndarray, values: Any, format: str | None = None
        ) -> Rows | None:
            return tap(
                Site(request.index, sequence, len(chosen), layer, tensor), positions, values, format, MLX
            )

        def read_out(tokens: Any, logits: Any) -> Any:
            """The cache is still as attention saw it: the loop may quantise it next."""
            newest, layers = np.array([len(prompt) - 1 + len(chosen)]), self._model.layers
            in_order = dict(enumerate(caches)) if len(caches) == len(layers) else {}
            for layer, cache in (watcher.caches if hooked else in_order).items():
                is_written = not hooked or layer in watcher.writers
                if is_written and any(watch.wants(layer, name) for name in CACHES):
                    for entry in read_cache(by_position(cache)):
                        offer(layer, *entry)
                for name, row in read_state(cache, layers[layer]) if hooked else ():
                    offer(layer, name, newest, row)
            offer(None, "logits", newest, logits)
            return logits

        def choose(logprobs: Any) -> Any:
            chosen.append(mx.argmax(logprobs, axis=-1).item())
            step = len(chosen) - 1
            return mx.array([request.forced[sequence][step] if request.forced else chosen[step]])

        hooked, watcher = tap.replaces or not watch.blind, Watcher(self._spec, offer, self._every_module)
        with watcher.watching(self._modules, self._places) if hooked else nullcontext():
            # The loop works one step ahead of the tokens that it yields.
            loop = generate_step(
                mx.array(prompt),
                self._model,
                max_tokens=request.steps - 1,
                sampler=choose,
                logits_processors=[read_out],
                prompt_cache=caches,
                **self._options,
            )
            try:
                list(loop)
            except (ValueError, NotImplementedError) as error:
                if self._options["kv_bits"] is None:
                    raise
                raise Refusal(
                    f"{LIBRARY} failed with a quantised cache: {first_line(error)}. "
                    "Change kv_bits or kv_group_size, or leave them out."
                ) from error
        return tuple(chosen)

    def _stop_ids(self) -> Tokens | None:
        """mlx-lm's loop asks its tokenizer, which adds its own end token to the config's."""
        with suppress(Refusal):  # it is raised again where text is needed
            if isinstance(self._tokenizer, Wrapped):
                return self._tokenizer.stop_ids or None
        return token_ids(self._stop) or None

    def _describe(self) -> Description:
        floats = [p for _, p in tree_flatten(self._model.parameters()) if mx.issubdtype(p.dtype, mx.floating)]
        dtype, options = format_of(max(floats, key=lambda p: p.size).dtype), self._options
        borders = {"chunk": options["prefill_step_size"], "rotation": options["max_kv_size"]}
        if options["kv_bits"]:
            borders["cache_quantization"] = options["quantized_kv_start"]
        return Description(
            engine="mlx",
            spec=self._spec,
            dtype=dtype,
            matmul=_matmul_format(),
            device="cpu" if mx.default_device() == mx.cpu else "gpu",
            versions={"mlx": mx.__version__, "mlx-lm": mlx_lm.__version__},
            settings={} if "dtype" in self._settings else {"dtype": dtype},
            origins=origins(self._places, {path: _source(m) for path, m in self._modules.items()}),
            stop_ids=self._stop_ids(),
            generation={},  # mlx-lm takes nothing but the stop tokens from a generation config
            borders={kind: position for kind, position in borders.items() if position},
            notes=self._notes(),
            patchable=True,
            every_module=self._every_module,
            operations=self._operations,
        )

    def _notes(self) -> tuple[Note, ...]:
        notes, caches = [], self._new_cache()
        parts = [(part, cache) for cache in caches for part in parts_of(cache) if not holds_state(part)]
        if unread := sorted({type(part).__name__ for part, _ in parts if not is_readable(part)}):
            notes.append(Note("cache", f"Caches of these kinds were not read: {', '.join(unread)}."))
        if any(is_readable(part) and part is not by_position(cache) for part, cache in parts):
            notes.append(Note("cache", "Of a layer's several caches by position, only the first was read."))
        if self._options["max_kv_size"] and hasattr(self._model, "make_cache"):
            notes.append(
                Note("cache", "mlx-lm ignores max_kv_size for this model, which makes its own cache.")
            )
        return tuple(notes)


def _source(module: Any) -> str | None:
    """MLX's own layers say nothing of a model."""
    return None if type(module).__module__.startswith("mlx.") else source_of(type(module).__call__)


def _matmul_format() -> str:
    """With CUDA, and on Apple's chips from the M5 on, MLX multiplies in TF32 unless MLX_ENABLE_TF32=0."""
    if mx.default_device() == mx.cpu:
        return "float32"
    return measured_matmul(lambda left, right: np.array(mx.array(left) @ mx.array(right)))
