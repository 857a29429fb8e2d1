"""The `python` engine: the generation loop around whatever the user's entry returns."""

from __future__ import annotations

import contextlib
import inspect
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.capture.modules import first_array, library_of, watching
from bisect_hooks.capture.pieces import Catch, Piece, Point, to_host
from bisect_hooks.capture.reader import Reader, newest_logits, offer, spec_of
from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import widen
from bisect_hooks.core.model_files import generation_to_obey
from bisect_hooks.core.names import CACHES
from bisect_hooks.core.sampling import process
from bisect_hooks.core.settings import Settings, family, first_given
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Request, Tokens, Watch, Weight
from bisect_hooks.core.user_code import load_function
from bisect_hooks.engines.python.weights import operations_of, parameters_of, read_weights
from bisect_hooks.text import load_tokenizer

_RETURNED = Point("logits")
_SHAPES = "a function from token ids to logits, a module, an object with prefill and decode, or an Engine"


def load(settings: Settings) -> Engine:
    if "entry" not in settings:
        raise Refusal(f"The python engine needs entry=FILE.py:FUNC, where FUNC returns {_SHAPES}.")
    entry = load_function(settings["entry"])
    if inspect.signature(entry).parameters:
        model = entry(settings.copy() if isinstance(settings, dict) else dict(settings))
    elif unread := first_given(settings, "dtype", "config.", "engine_args."):
        raise Refusal(f"The entry takes no argument, so {unread} would do nothing. Let it take the settings.")
    else:
        model = entry()
    return model if isinstance(model, Engine) else Loop(model, settings)


class Loop(Engine):
    def __init__(self, model: Any, settings: Settings) -> None:
        self._model = model
        self._module: Any = model if library_of(model) else getattr(model, "module", None)
        self._cached = hasattr(model, "prefill") and hasattr(model, "decode")
        if not (self._cached or callable(model)):
            raise Refusal(f"The entry returned a {type(model).__name__}. It must return {_SHAPES}.")
        if library_of(model) == "flax.linen" and model.scope is None:
            raise Refusal("The entry's Linen module has no weights. Return module.bind(variables).")
        self._tokenizer = None
        if "tokenizer" in settings or ("model" in settings and Path(settings["model"]).is_dir()):
            self._tokenizer = load_tokenizer(Path(settings.get("tokenizer") or settings["model"]))
        self._generation = generation_to_obey(Path(settings["model"])) if "model" in settings else {}
        libraries = [name for name in ("numpy", "jax", "flax", "torch") if name in sys.modules]
        description = Description(
            "python",
            spec_of(settings.get("model"), family(settings, "config.")),
            versions={"python": platform.python_version()}
            | {name: str(sys.modules[name].__version__) for name in libraries},
            disturbed="jax" in libraries,
            generation=self._generation,
        )
        # With no checkpoint there is nothing to match a module's weights with.
        self._parameters = parameters_of(self._module) if description.spec else {}
        self._reader = Reader(description, settings.get("names", {}), settings.get("dtype"), self._parameters)
        self._notes = {} if self._cached else {"decode": "The model has no decode: every step was a prefill."}

    def describe(self) -> Description:
        notes = tuple(Note(*note) for note in self._notes.items())
        description = self._reader.describe()
        operations = tuple(operations_of(self._parameters, self._reader)) if self._parameters else ()
        return replace(description, notes=description.notes + notes, operations=operations)

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return read_weights(self._parameters, self._reader, layer)

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        if any(len(request.sequences) > 1 for request in requests):
            self._notes["batch"] = "The sequences of a batch were run one at a time."
        with sys.modules["torch"].no_grad() if "torch" in sys.modules else contextlib.nullcontext():
            return [
                [self._generate(request, sequence, watch, tap) for sequence in range(len(request.sequences))]
                for request in requests
            ]

    def _generate(self, request: Request, sequence: int, watch: Watch, tap: Tap) -> Tokens:
        tokens, chosen, cache = list(request.sequences[sequence]), [], None
        for step in range(request.steps):
            unwatched = contextlib.nullcontext(Catch())
            watched = watching(self._module, self._reader.names, inputs=bool(self._parameters))
            with unwatched if watch.blind else watched as catch:
                result, cache = self._step(tokens, step, cache)
            if (returned := first_array(result)) is None:
                raise Refusal(
                    f"The model returned a {type(result).__name__}. It must return logits, as floats."
                )
            catch.pieces.append(Piece(_RETURNED, None, to_host(returned)))
            catch.pieces = [p for p in catch.pieces if p.point.name != "logits" or p.point is _RETURNED]
            catch.pieces += self._caches(cache, watch)
            tensors = self._reader.read(catch, [len(tokens)])
            offer(tensors, tap, request.index, step, sequence)
            logits = newest_logits(tensors, 0, len(tokens))
            if logits is None:
                raise Refusal("names gives the logits another name. Remove that row.")
            chosen.append(int(process(widen(logits), tokens, step, self._generation).argmax()))
            tokens.append(request.forced[sequence][step] if request.forced else chosen[-1])
        return tuple(chosen)

    def _step(self, tokens: list[int], step: int, cache: Any) -> tuple[Any, Any]:
        if not self._cached:
            return self._model(self._ids(tokens)), None
        if step == 0:
            result = self._model.prefill(self._ids(tokens))
        else:
            result = self._model.decode(self._ids(tokens[-1:]), len(tokens) - 1, cache)
        if not isinstance(result, tuple) or len(result) != 2:
            raise Refusal("prefill and decode must each return (logits, cache).")
        return result

    def _ids(self, tokens: list[int]) -> Any:
        """[1, token], in the module's own kind of array."""
        ids, library = np.array([tokens], np.int64), library_of(self._module)
        if library == "torch.nn":
            device = next((weight.device for weight in self._module.parameters()), None)
            return sys.modules["torch"].as_tensor(ids, device=device)
        return sys.modules["jax"].numpy.asarray(ids) if library else ids

    def _caches(self, cache: Any, watch: Watch) -> list[Piece]:
        if not (self._cached and hasattr(self._model, "caches")):
            return []
        if not watch.wants_a_cache:
            return []
        return [
            Piece(Point(name), layer, to_host(values))
            for layer, both in enumerate(self._model.caches(cache))
            for name, values in zip(CACHES, both)
        ]
