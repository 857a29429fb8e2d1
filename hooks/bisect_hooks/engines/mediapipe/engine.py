"""The `mediapipe` engine. MediaPipe builds its graph in C++, so the built-in decoder stands in for its kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import NORMS
from bisect_hooks.core.settings import Settings, first_given
from bisect_hooks.core.tap import HOST, Tap
from bisect_hooks.core.types import Description, Note, Request, Tokens, Watch, Weight
from bisect_hooks.decoder.quantize import Quantized, packed
from bisect_hooks.engines.jax.network import Formats
from bisect_hooks.engines.jax.passes import Generation, Model
from bisect_hooks.engines.mediapipe.store import Matrix, Store
from bisect_hooks.text import load_tokenizer

_ROWS = 4096  # of the embedding, widened at a time


def load(settings: Settings) -> Engine:
    return MediaPipe(settings)


class MediaPipe(Engine):
    def __init__(self, settings: Settings) -> None:
        if key := first_given(settings, "names", "config.", "engine_args."):
            raise Refusal(f"The mediapipe engine has no use for {key}. Set it for the other side only.")
        store = self._store = Store(Path(settings["model"]))
        self._tokenizer = (
            load_tokenizer(Path(settings["tokenizer"])) if "tokenizer" in settings else store.tokenizer
        )
        dtype = settings.get("dtype", "float16" if store.for_gpu else "float32")
        self._formats = Formats(dtype, settings.get("norm_dtype", "float32"))
        self._bits: dict[str, int] = {}
        layers = (None, *range(len(store.spec.layers)))
        arrays = {
            layer: {n: self._place(n, own) for n, own in store.names(layer).items()} for layer in layers
        }
        arrays[None]["logits"] = arrays[None]["embed"]
        self._model = Model(store.spec, arrays, dict.fromkeys(layers, self._formats), {"dtype": dtype})

    def describe(self) -> Description:
        message = "The file's weights ran on the built-in decoder. MediaPipe's kernels, and a phone's, were not tested."
        return Description(
            engine="mediapipe",
            spec=self._store.spec,
            dtype=self._formats.dtype,
            versions={"jax": jax.__version__},
            settings={"dtype": self._formats.dtype, "norm_dtype": self._formats.norm_dtype},
            stop_ids=self._store.stop_ids,
            notes=(Note("device", message),),
            patchable=True,
        )

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        with jax.default_matmul_precision("highest"):
            return [Generation(self._model, None, request, watch, tap).run() for request in requests]

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        weights = {}
        for name, own in self._store.names(layer).items():
            if name in NORMS:
                weights[name] = Weight(self._store.norm(own), "float32", own)
            elif name == "embed":
                table = HOST.take(self._model.weights[None][name], None)
                weights[name] = weights["logits"] = Weight(table, f"int{self._bits[own]}/row", own)
            else:
                matrix = self._store.matrix(name, own)
                weights[name] = Weight(matrix.codes * matrix.scales[:, None], f"int{matrix.bits}/row", own)
        return weights

    def _place(self, name: str, own: str) -> Any:
        """The layers stay quantised, which takes an eighth of the memory. The decoder indexes the embedding."""
        if name in NORMS:
            return jnp.asarray(self._store.norm(own))
        matrix = self._store.matrix(name, own)
        self._bits[own] = matrix.bits
        if name != "embed":
            return jax.device_put(_quantized(matrix))
        table = np.empty(matrix.codes.shape, jnp.dtype(self._formats.dtype))
        for rows in (slice(start, start + _ROWS) for start in range(0, len(table), _ROWS)):
            table[rows] = matrix.codes[rows] * matrix.scales[rows, None]
        return jax.device_put(table).block_until_ready()


def _quantized(matrix: Matrix) -> Quantized:
    """Each row is one group."""
    return packed(matrix.codes[:, None], matrix.scales[:, None, None], matrix.bits, matrix.codes.shape[1])
