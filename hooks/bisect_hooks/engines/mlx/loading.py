"""Loads a model as mlx-lm does, and reads what its config means."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_map_with_path
from mlx_lm import utils

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.files import read_json, require_no_bom
from bisect_hooks.core.settings import Settings, family
from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder.config import override, read_dequantized_spec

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
    # Older releases run it unasked.
    if changes.get("model_file", written.get("model_file")) and not settings.get("trust_remote_code"):
        raise Refusal("The model's config names code to run. If you trust it, set trust_remote_code=true.")
    try:
        model, config = utils.load_model(folder, **options)
    except (ValueError, TypeError, KeyError, AttributeError, OSError, RuntimeError, SystemExit) as error:
        raise Refusal(
            f"{LIBRARY} cannot load {folder}: {first_line(error)}. "
            "Check the checkpoint, or try another release with requires=mlx-lm==VERSION."
        ) from error
    if "dtype" in settings:
        _cast(model, getattr(mx, settings["dtype"]))
    if "q_bits" in settings:
        _quantize(model, config, settings["q_bits"], settings.get("q_group_size", 64))
    mx.eval(model.parameters())
    return model, config


def _cast(model: Any, dtype: Any) -> None:
    """As `mlx_lm.convert` does: a model may keep some parameters wide, such as its router's bias."""
    allowed = getattr(model, "cast_predicate", lambda path: True)

    def cast(path: str, values: Any) -> Any:
        return values.astype(dtype) if allowed(path) and mx.issubdtype(values.dtype, mx.floating) else values

    model.update(tree_map_with_path(cast, model.parameters()))


def _quantize(model: Any, config: Mapping[str, Any], bits: int, group: int) -> None:
    """By mlx-lm's own function, since a model may ask for more bits in some modules."""
    if not any(hasattr(m, "to_quantized") and m.weight.shape[-1] % group == 0 for m in model.modules()):
        raise Refusal(
            f"No weight is left to quantise in groups of {group}. Change q_group_size or drop q_bits."
        )
    try:
        utils.quantize_model(model, config, group, bits)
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
