"""The `maxtext` engine: unedited MaxText, driven through `MaxEngine`."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from bisect_hooks.core.arithmetic import approximation_on
from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import Settings, family, tokenizer_path
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Request, Tokens, Watch, Weight
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.engines.maxtext import architecture, config, weights
from bisect_hooks.engines.maxtext.architecture import word
from bisect_hooks.engines.maxtext.arithmetic import matmul_format, rounding_notes, tensor_formats
from bisect_hooks.engines.maxtext.cache import CacheReader
from bisect_hooks.engines.maxtext.generation import Series
from bisect_hooks.engines.maxtext.layout import Layout
from bisect_hooks.engines.maxtext.loading import load_engine
from bisect_hooks.engines.maxtext.origins import origins
from bisect_hooks.engines.maxtext.programs import Unwatched, Watched
from bisect_hooks.engines.maxtext.tokenizer import named_tokenizer
from bisect_hooks.text import load_tokenizer

_SHOWN = ("max_prefill_predict_length", "max_target_length", "scan_layers", "quantize_kvcache")


def load(settings: Settings) -> Engine:
    return MaxText(settings)


class MaxText(Engine):
    def __init__(self, settings: Settings) -> None:
        model, keys = Path(settings["model"]), config.own_keys(settings)
        if model.is_dir():
            checkpoint = Checkpoint(model, family(settings, "config."))
            file = config.package() / "configs" / "base.yml"
            # MaxText casts weights to dtype as it uses them, so wider ones would only take memory.
            frugal = {"per_device_batch_size": 1, "weight_dtype": keys.get("dtype", "bfloat16")}
            keys = architecture.keys_for(checkpoint.spec) | frugal | keys
        else:
            checkpoint, file = None, _own_file(model, settings)
        self._config = config.initialize(file, keys)
        self._tokenizer = self._find_tokenizer(settings, config.read_file(file) | keys, checkpoint)
        self._layout = Layout(architecture.spec_of(self._config.get_keys()), self._config)
        source = None if self._config.load_parameters_path else checkpoint
        self._loaded = load_engine(self._config, weights.to_maxtext(source, self._layout) if source else None)
        self._watched, self._unwatched = Watched(self._loaded, self._layout), Unwatched(self._loaded)
        self._caches = CacheReader(self._loaded.engine, self._layout)
        self._formats = tensor_formats(self._layout, jax.default_backend())
        self._description = self._describe(checkpoint, keys)

    def describe(self) -> Description:
        return self._description

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        if self._layout.spec.unsupported:
            return {}
        return weights.from_maxtext(self._loaded.tree, self._layout, layer)

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        program = self._unwatched if watch.blind else self._watched
        series = Series(self._loaded.engine, program, self._caches, self._layout, self._formats, watch, tap)
        return [series.run(request) for request in requests]

    def _find_tokenizer(
        self, settings: Settings, written: config.Keys, checkpoint: Checkpoint | None
    ) -> Tokenizer | None:
        """Only one that the user names: MaxText's own fallback is a download from the hub."""
        if "tokenizer" not in settings and written.get("tokenizer_path"):
            return named_tokenizer(self._config.tokenizer_path, self._config.add_bos)
        if "tokenizer" in settings or checkpoint:
            return load_tokenizer(tokenizer_path(settings))
        return None

    def _describe(self, checkpoint: Checkpoint | None, keys: config.Keys) -> Description:
        own, device = self._config, jax.devices()[0]
        versions = {}
        for name in ("maxtext", "jax", "flax"):
            with suppress(importlib.metadata.PackageNotFoundError):  # a checkout that is not installed
                versions[name] = importlib.metadata.version(name)
        return Description(
            engine="maxtext",
            spec=self._layout.spec,
            dtype=own.dtype.name,
            matmul=matmul_format(device.platform, word(own.matmul_precision)),
            device="cpu" if device.platform == "cpu" else device.device_kind,
            approximation=approximation_on(device.device_kind),
            versions=versions,
            settings={"dtype": own.dtype.name, **{key: getattr(own, key) for key in _SHOWN}},
            origins=origins(self._layout),
            stop_ids=checkpoint.stop_ids() if checkpoint else None,
            max_prompt=own.max_prefill_predict_length,
            max_length=own.max_target_length,
            notes=(*_notes(own, keys, checkpoint is not None), *rounding_notes(self._formats)),
            disturbed=True,
        )


def _own_file(model: Path, settings: Settings) -> Path:
    if model.suffix != ".yml":
        raise Refusal(
            f"{model.name} is neither a Hugging Face checkpoint's folder nor a .yml file of MaxText's. "
            "For an Orbax checkpoint, give your .yml file and load_parameters_path."
        )
    if overrides := family(settings, "config."):
        raise Refusal(f"config.{min(overrides)} is for a Hugging Face config. Set MaxText's own key instead.")
    return model


def _notes(own: Any, keys: config.Keys, has_checkpoint: bool) -> Iterator[Note]:
    if not has_checkpoint and not own.load_parameters_path:
        yield Note("weights", "No load_parameters_path is set, so MaxText ran on random weights.")
    if "prompt" in keys:
        yield Note("prompt", "MaxText's prompt setting was not used. Give the text with -p.")
    if keys.get("decode_sampling_strategy", "greedy") != "greedy":
        yield Note("sampling", "MaxText's decode_sampling_strategy was not used: every step is greedy.")
    if own.use_chunked_prefill:
        yield Note(
            "chunk", "Chunked prefill is a server's doing, and was not used: prompts were prefilled whole."
        )
