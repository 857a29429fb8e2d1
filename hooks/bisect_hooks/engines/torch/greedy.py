"""Makes `generate` greedy and endless, and leaves the rest of the model's generation config alone."""

from __future__ import annotations

from typing import Any

import transformers
from transformers.generation import configuration_utils, utils

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.types import Tokens

# Each of these would end the loop early or choose another loop.
_SWITCHED_OFF = (
    *("eos_token_id", "stop_strings", "max_time", "exponential_decay_length_penalty", "penalty_alpha"),
    *("dola_layers", "prompt_lookup_num_tokens", "assistant_early_exit", "constraints", "force_words_ids"),
)


def stop_ids(model: Any) -> Tokens:
    ids = model.generation_config.eos_token_id
    return () if ids is None else (ids,) if isinstance(ids, int) else tuple(ids)


def make_greedy(model: Any, cache: str, vocab: int) -> dict[str, Any]:
    """Edits the generation config, which old releases fall back on, and returns arguments for `generate`."""
    config = model.generation_config
    pads = (config.pad_token_id, *stop_ids(model), 0)
    options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    options["pad_token_id"] = next(pad for pad in pads if isinstance(pad, int) and 0 <= pad < vocab)
    config._from_model_config = False  # or it would be made anew from the model's config
    for name in _SWITCHED_OFF:
        if hasattr(config, name):
            setattr(config, name, None)
    if hasattr(config, "disable_compile"):  # hooks cannot run inside a compiled step
        config.disable_compile = True
    if cache != "default":
        options["use_cache"] = cache != "none"
        config.cache_implementation = _cache_implementation(cache)
    return options


def _cache_implementation(cache: str) -> str | None:
    # Old releases silently ignore a name that they do not know.
    known = {
        *getattr(configuration_utils, "ALL_CACHE_IMPLEMENTATIONS", ()),
        *getattr(utils, "NEED_SETUP_CACHE_CLASSES_MAPPING", ()),
    } - {"paged"}  # continuous batching, which is another loop
    if cache in known:
        return cache
    if cache in ("none", "dynamic"):
        return None
    choices = ", ".join(sorted({"default", "none", "dynamic", *known}))
    raise Refusal(
        f"transformers {transformers.__version__} has no cache named {cache}. Use one of: {choices}."
    )
