"""A checkpoint's config: the user's overrides going in, and what this release made of it coming out."""

from __future__ import annotations

import copy
import difflib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.spec import LayerSpec, Spec
from bisect_hooks.decoder.config import read_dequantized_spec
from bisect_hooks.engines.torch.layout import find_stack, text_modules

RELEASE = tuple(int(part) for part in transformers.__version__.split(".")[:2])
_OLD_ROPE_KEYS = {"rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor"}


def load_config(folder: Path, overrides: Mapping[str, Any], remote_code: bool) -> Any:
    """Overrides act as edits of config.json, so that whatever transformers derives from a key follows it."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
    if not overrides:
        return config
    written = copy.deepcopy(type(config).get_config_dict(str(folder))[0])
    for key, value in overrides.items():
        text = getattr(config, "text_config", None)
        if text is not None and key.split(".")[0] in _keys(text, written.get("text_config") or {}):
            _override(written.setdefault("text_config", {}), text, key, value)
        else:
            _override(written, config, key, value)
    edited = type(config).from_dict(written)
    edited.name_or_path = str(folder)
    return edited


def prefill_in_chunks(model: Any, tokens: int) -> None:
    if not hasattr(model.generation_config, "prefill_chunk_size"):
        raise Refusal(
            f"transformers {transformers.__version__} cannot prefill in chunks. Leave prefill_chunk out."
        )
    model.generation_config.prefill_chunk_size = tokens


def spec_of(model: Any, with_towers: bool = False) -> Spec:
    """Of an architecture that the built-in decoder lacks, the running model tells the sizes that matter."""
    try:
        spec = read_dequantized_spec(as_loaded(model.config))
        if with_towers:
            spec = replace(spec, unsupported=(*spec.unsupported, "encoders"))
        if not spec.unsupported:
            return spec
    except Refusal:
        kind = model.config.model_type
        spec = Spec(kind, 0, 0, 0, 0, 0, 0, (), 1.0, unsupported=(f"model_type {kind}",))
    modules = text_modules(model)
    count, table = len(modules[find_stack(modules)]), getattr(model.get_input_embeddings(), "weight", None)
    layers = spec.layers if len(spec.layers) == count else (LayerSpec(),) * count
    vocab, hidden = table.shape if table is not None and not spec.vocab else (spec.vocab, spec.hidden)
    return replace(spec, layers=layers, vocab=vocab, hidden=hidden)


def as_loaded(config: Any) -> dict[str, Any]:
    """The config's values, less newer keys that an old release carries along without reading them."""
    values = config.to_dict()
    if hasattr(getattr(config, "text_config", None), "to_dict"):
        values["text_config"] = as_loaded(config.text_config)
    else:
        values.update({usual: values[own] for usual, own in config.attribute_map.items() if own in values})
        heads = getattr(config, "num_attention_heads", 1)  # a recurrent model has none
        values.setdefault("num_attention_heads", heads)
    if RELEASE < (5, 0):
        declared = inspect.signature(type(config).__init__).parameters
        for key in {"rope_parameters", "layer_types"} - set(declared):
            values.pop(key, None)
    return values


def _keys(config: Any, written: Mapping[str, Any]) -> set[str]:
    keys = {*written, *config.to_dict(), *config.attribute_map}
    return keys | _OLD_ROPE_KEYS if "rope_parameters" in keys else keys


def _override(written: dict[str, Any], config: Any, key: str, value: Any) -> None:
    first, *inner = key.split(".")
    known = _keys(config, written)
    if first not in known:
        nearest = difflib.get_close_matches(first, known, 1)
        hint = f"Did you mean config.{nearest[0]}?" if nearest else "Use a key of its config.json."
        raise Refusal(f"The model's config has no key {first}. {hint}")
    first = config.attribute_map.get(first, first)
    if first in _OLD_ROPE_KEYS and written.get("rope_parameters"):
        _respell_rope(written)
    if inner and first not in written:
        written[first] = config.to_dict().get(first)
    *tables, last = first, *inner
    for table in tables:
        if written.get(table) is None:
            written[table] = {}
        written = written[table]
        if not isinstance(written, dict):
            raise Refusal(f"config.{key} cannot be set, since {table} is not a table. Set config.{table}.")
    written[last] = value


def _respell_rope(written: dict[str, Any]) -> None:
    """Spelt the new way, the file would win over an override in the old way, which every release reads."""
    tables = written.pop("rope_parameters")
    rope = dict(tables.get("full_attention", tables))
    if "rope_theta" in tables.get("sliding_attention", {}):
        written["rope_local_base_freq"] = tables["sliding_attention"]["rope_theta"]
    written.update({key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope})
    written["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
