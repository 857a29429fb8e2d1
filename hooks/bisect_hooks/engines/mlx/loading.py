"""Loads a model and its tokenizer as mlx-lm does, and reads what its config means."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx_lm import utils

from bisect_hooks.core.engine import Tokenizer
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import Settings, family
from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder.checkpoint import read_json, require_no_bom
from bisect_hooks.decoder.config import override, read_dequantized_spec
from bisect_hooks.text import load_tokenizer
from bisect_hooks.text.auto import Auto, has_vocabulary

LIBRARY = f"mlx-lm {mlx_lm.__version__}"


def load_model(settings: Settings) -> tuple[Any, dict[str, Any]]:
    folder = Path(settings["model"])
    if not (folder / "config.json").is_file():
        raise Refusal(f"{folder} has no config.json. Give the mlx engine a checkpoint folder or a hub id.")
    require_no_bom(folder)
    written, changes = read_json(folder / "config.json"), family(settings, "config.")
    options: dict[str, Any] = {}
    if changes:
        edited = override(written, changes)
        options["model_config"] = {"text_config": edited} if "text_config" in written else edited
    if "trust_remote_code" in inspect.signature(utils.load_model).parameters:
        options["trust_remote_code"] = settings.get("trust_remote_code", False)
    if written.get("model_file") and not settings.get("trust_remote_code"):  # older releases run it unasked
        raise Refusal("The model's config names code to run. If you trust it, set trust_remote_code=true.")
    try:
        model, config = utils.load_model(folder, **options)
    except (ValueError, TypeError, KeyError, OSError, RuntimeError) as error:
        raise Refusal(
            f"{LIBRARY} cannot load {folder}: {first_line(error)}. "
            "Check the checkpoint, or try another release with requires=mlx-lm==VERSION."
        ) from error
    if "dtype" in settings:
        model.set_dtype(getattr(mx, settings["dtype"]))
    if "q_bits" in settings:
        _quantize(model, settings["q_bits"], settings.get("q_group_size", 64))
    mx.eval(model.parameters())
    return model, config


def _quantize(model: Any, bits: int, group: int) -> None:
    def fits(path: str, module: Any) -> bool:
        return hasattr(module, "to_quantized") and module.weight.shape[-1] % group == 0

    if not any(fits(*pair) for pair in model.named_modules()):
        raise Refusal(
            f"No weight is left to quantise in groups of {group}. Change q_group_size or drop q_bits."
        )
    try:
        nn.quantize(model, group, bits, class_predicate=fits)
    except ValueError as error:
        raise Refusal(
            f"MLX cannot quantise so: {first_line(error)}. Change q_bits or q_group_size."
        ) from error


def spec_of(config: Mapping[str, Any]) -> Spec | None:
    """As the config means it, so that a key which the model's code ignores shows as a fault."""
    try:
        spec = read_dequantized_spec(config)
    except Refusal:  # mlx-lm could read it, so it is no transformer that we have words for
        return None
    if not config.get("rope_traditional"):
        return spec
    layers = (
        replace(layer, rope=layer.rope and replace(layer.rope, interleaved=True)) for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers))


def open_tokenizer(path: Path, remote_code: bool) -> Tokenizer | None:
    if path.is_file():
        return load_tokenizer(path)
    if not has_vocabulary(path):
        return None
    try:
        return _Wrapped(utils.load_tokenizer(path, {"trust_remote_code": remote_code}))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise Refusal(
            f"{LIBRARY} cannot load the tokenizer in {path}: {first_line(error)}. "
            "Name another with -s tokenizer=PATH."
        ) from error


class _Wrapped(Auto):
    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper._tokenizer, wrapper.apply_chat_template)

    def encode(self, text: str) -> Sequence[int]:
        """mlx-lm adds no start token to a prompt that begins with one."""
        start = self._tokenizer.bos_token
        return self._tokenizer.encode(text, add_special_tokens=start is None or not text.startswith(start))
