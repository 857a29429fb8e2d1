"""The keys of a transformers config, however a release or a family spells them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bisect_hooks.core.errors import Refusal
from bisect_hooks.decoder.families import FAMILIES, Family

_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "attention_heads"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "intermediate_size": ("n_inner",),
    "max_position_embeddings": ("n_positions",),
    "rms_norm_eps": ("layer_norm_epsilon",),
    "hidden_act": ("activation_function",),
    "num_local_experts": ("num_experts",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
}


class Reader:
    """A config under all the spellings of its keys, with its family's defaults."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.name = str(config.get("model_type"))
        self.family = FAMILIES.get(self.name, Family(windows="all"))
        self.unsupported = [] if self.name in FAMILIES else [f"model_type {self.name}"]
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """A null in the config switches a feature off, so it does not fall back to the family's value."""
        spellings = (key, *_SPELLINGS.get(key, ()))
        self.asked.update(spellings)
        found = [self.config[spelling] for spelling in spellings if spelling in self.config]
        values = found or [self.family.defaults.get(key)]
        return next((value for value in values if value is not None), default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise Refusal(
                f"The model's config needs {key} as a positive whole number, and has {value!r:.40}."
            )
        return value

    def number(self, key: str) -> float | None:
        return None if self.get(key) is None else float(self.get(key))
