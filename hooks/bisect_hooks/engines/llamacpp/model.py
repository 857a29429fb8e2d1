"""Loads a model and makes its contexts, from the user's settings."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf

from bisect_hooks.core.errors import Refusal, if_it_crashes
from bisect_hooks.core.settings import Settings, family, nearest_key
from bisect_hooks.engines.llamacpp.architecture import read_spec
from bisect_hooks.engines.llamacpp.file import GgufFile
from bisect_hooks.engines.llamacpp.layouts import Override
from bisect_hooks.engines.llamacpp.library import Library
from bisect_hooks.engines.llamacpp.numbers import type_number
from bisect_hooks.engines.llamacpp.ollama import read_manifest
from bisect_hooks.engines.llamacpp.weights import unknown_tensors

CELL_PADDING = 256  # llama.cpp rounds a cache up to this itself
_MAX_THREADS = 8
_LARGEST = 2**31 - 1
# Keys that llama.cpp reads though a file need not have them, with a value of the right type.
_OPTIONAL_KEYS = {
    **dict.fromkeys(("rope.freq_base", "rope.freq_base_swa", "rope.scaling.factor"), 0.0),
    "rope.scaling.type": "",
    "rope.scaling.original_context_length": 0,
    "attention.sliding_window": 0,
}
_OVERRIDE_TYPES = (int, float, bool, str)  # in the order of their tags


class Model:
    def __init__(self, library: Library, settings: Settings) -> None:
        self.library, self._settings = library, settings
        self.ollama = read_manifest(Path(settings["model"]))
        self.generation = self.ollama.generation() if self.ollama else None
        self.file = GgufFile(library, self.ollama.gguf if self.ollama else Path(settings["model"]))
        self.cache_types = [settings.get(f"cache_type_{part}", "f16").upper() for part in "kv"]
        changes = _changes(self.file, family(settings, "config."))
        params, fields = library.model_params()
        layers = settings.get("n_gpu_layers", fields.n_gpu_layers)
        self.gpu = library.gpu() if layers else None
        if settings.get("n_gpu_layers") and self.gpu is None:
            raise Refusal(
                f"{library.path} finds no GPU. Set n_gpu_layers=0, or name another build with library=."
            )
        fields.n_gpu_layers = 999 if layers < 0 else min(layers, _LARGEST)  # old builds do not know -1
        # With no layers on it, llama.cpp would still send large batches to the GPU.
        self._no_devices, self._overrides = (ctypes.c_void_p * 1)(), _overrides(changes)
        fields.devices = None if self.gpu else ctypes.addressof(self._no_devices)
        fields.kv_overrides = ctypes.addressof(self._overrides) if changes else None
        if_it_crashes(
            f"llama.cpp stopped while loading {self.file.path}. Check its metadata, or convert it again."
        )
        self.handle = library.llama_model_load_from_file(os.fsencode(self.file.path), params)
        if_it_crashes(None)
        if not self.handle:
            raise Refusal(f"llama.cpp cannot load {self.file.path}: {_explained(library.complaint())}")
        self.vocab = library.llama_model_get_vocab(self.handle)
        spec = read_spec(self.file, self.file.metadata | changes, library.llama_vocab_n_tokens(self.vocab))
        self.spec = replace(spec, unsupported=spec.unsupported or unknown_tensors(self.file))
        self.recurrent = any(
            asks and asks(self.handle)
            for asks in (library.llama_model_is_recurrent, library.llama_model_is_hybrid)
        )
        self.rotated: set[str] = set()  # the caches that, by its log, llama.cpp rotates before it quantises

    def setting(self, key: str, default: Any) -> Any:
        """The user's, else Ollama's."""
        return self._settings.get(key, self.ollama.settings().get(key, default) if self.ollama else default)

    @property
    def threads(self) -> int:
        return min(self.setting("n_threads", min(max((os.cpu_count() or 1) // 2, 1), _MAX_THREADS)), _LARGEST)

    @contextmanager
    def context(self, cells: int, sequences: int, callback: Any) -> Iterator[int]:
        library = self.library
        params, fields = library.context_params()
        self._configure(fields, cells, sequences)
        fields.cb_eval = ctypes.cast(callback, ctypes.c_void_p)
        library.log.clear()
        if_it_crashes(
            "llama.cpp itself crashed. Try flash_attn=off, the default cache types or n_gpu_layers=0."
        )
        context = library.llama_init_from_model(self.handle, params)
        if not context:
            raise Refusal(f"llama.cpp refuses these settings: {library.complaint()}. Change them.")
        self.rotated = {f"{part}_cache" for part in re.findall(r"attn_rot_([kv]) = 1", "".join(library.log))}
        try:
            yield context
        finally:
            library.llama_free(context)
            if_it_crashes(None)

    def _configure(self, fields: Any, cells: int, sequences: int) -> None:
        settings = self._settings
        fields.n_ctx = cells + -cells % CELL_PADDING
        fields.n_seq_max, fields.kv_unified = sequences, sequences > 1
        for key in ("n_ctx", "n_batch", "n_ubatch", "swa_full"):
            setattr(fields, key, min(self.setting(key, getattr(fields, key)), _LARGEST))
        fields.n_threads_batch = fields.n_threads = self.threads
        fields.type_k, fields.type_v = map(type_number, self.cache_types)
        if "flash_attn" in settings:
            name = "flash_attn" if hasattr(fields, "flash_attn") else "flash_attn_type"
            setattr(fields, name, settings["flash_attn"])
        known = [name for name, type in fields._fields_ if type is not ctypes.c_void_p]
        for key, value in family(settings, "engine_args.").items():
            if key not in known:
                nearest = nearest_key(key, known)
                raise Refusal(f"llama_context_params has no {key} in this build. Did you mean {nearest}?")
            try:
                setattr(fields, key, value)
            except TypeError:
                raise Refusal(
                    f"engine_args.{key} cannot be {value!r}. Give the number that llama.h has."
                ) from None


def _changes(file: GgufFile, given: Mapping[str, Any]) -> dict[str, Any]:
    """`config.KEY` settings under their full keys, each with the type that llama.cpp will ask for."""
    prefix = f"{file.architecture}."
    known = {prefix + key: value for key, value in _OPTIONAL_KEYS.items()} | file.metadata
    known = {gguf.Keys.Tokenizer.ADD_BOS: False, gguf.Keys.Tokenizer.PRE: ""} | known
    changes = {}
    for key, value in given.items():
        full = key if key in known else prefix + key
        if full not in known:
            nearest = nearest_key(key, [name.removeprefix(prefix) for name in known])
            raise Refusal(f"The GGUF's metadata has no key {key}. Did you mean config.{nearest}?")
        kind = type(known[full])
        changes[full] = value = float(value) if kind is float and type(value) is int else value
        if type(value) is not kind or kind is list or max(len(str(x).encode()) for x in (value, full)) > 127:
            raise Refusal(
                f"config.{key} cannot be {value!r:.40}. Give one short value, like {known[full]!r:.40}."
            )
    return changes


def _overrides(changes: Mapping[str, Any]) -> Any:
    overrides = (Override * (len(changes) + 1))()  # an empty key ends the list
    for override, (key, value) in zip(overrides, changes.items()):
        override.tag, override.key = _OVERRIDE_TYPES.index(type(value)), key.encode()
        setattr(override.value, type(value).__name__, value.encode() if isinstance(value, str) else value)
    return overrides


def _explained(complaint: str) -> str:
    shapes = re.search(r"wrong shape; expected (\d+), (\d+)(?:, 1)*, got (\d+), (\d+)", complaint)
    if shapes and shapes.group(1, 2) == shapes.group(4, 3):
        return f"{complaint}. It is transposed. Convert the model again."
    if "unknown" in complaint:
        return f"{complaint}. Name a newer build with library=, or convert the model again."
    return f"{complaint}. Convert the model again."
