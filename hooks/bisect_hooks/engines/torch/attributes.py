"""The plain numbers, flags and words that a model's modules were set up with."""

from __future__ import annotations

import math
from typing import Any

from torch import nn

from bisect_hooks.engines.torch.layout import Layout

CONFIG = "config"  # in place of a module's path
_ONLY_SIZES = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Dropout)
_NO_BEARING = ("training", "layer_idx", "gradient_checkpointing", "transformers_version", "name_or_path")


def attributes_of(model: Any, layout: Layout) -> dict[str, dict[str, Any]]:
    """By path."""
    owners = {member.path: member.module for member in layout.members}
    if owners:
        owners[CONFIG] = getattr(model.config, "text_config", None) or model.config
    return {path: found for path, owner in owners.items() if (found := plain_attributes(owner))}


def plain_attributes(owner: Any) -> dict[str, Any]:
    if type(owner) in _ONLY_SIZES:
        return {}
    own = {name: value for name, value in vars(owner).items() if name[0] != "_" and name not in _NO_BEARING}
    return {name: value for name, value in own.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return value.isidentifier() and len(value) < 32  # the name of a choice, and never a path or a key
    return value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
