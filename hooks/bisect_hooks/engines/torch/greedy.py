"""Makes `generate` greedy and endless, and leaves the rest of the model's generation config alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers
from transformers.generation import configuration_utils, utils

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.model_files import read_model_files
from bisect_hooks.core.sampling import ENDINGS, LOOPS, in_effect, malformed
from bisect_hooks.core.types import Note, Tokens

# Each of these would end the loop early or choose another loop. The least lengths act only through the stop tokens.
_SWITCHED_OFF = (
    "eos_token_id",
    "forced_decoder_ids",
    *(key for key in ENDINGS if not key.startswith("min_")),
    *LOOPS,
)
_LOOKUP = "prompt_lookup_num_tokens"  # the one loop among them that can be followed


def stop_ids(model: Any) -> Tokens:
    ids = model.generation_config.eos_token_id
    return () if ids is None else (ids,) if isinstance(ids, int) else tuple(ids)


def generation_of(model: Any, folder: Path) -> dict[str, Any]:
    """What the model would do with its logits. Ask before `make_greedy`."""
    generation, files = in_effect(vars(model.generation_config)), read_model_files(folder)
    if key := malformed(generation):
        raise Refusal(f"The model's generation config has a {key} that cannot be used. Correct it.")
    for key in LOOPS:
        if key in generation and files and key not in files.generation and key != _LOOKUP:
            raise Refusal(
                f"The patch sets {key}, and the loop that this chooses cannot be followed. Take it out."
            )
    return generation


def lookup_of_patch(model: Any, folder: Path) -> dict[str, Any]:
    """As an argument for `generate`. Ask before `make_greedy`."""
    tokens, files = getattr(model.generation_config, _LOOKUP, None), read_model_files(folder)
    return {_LOOKUP: tokens} if tokens and files and tokens != files.generation.get(_LOOKUP) else {}


def unseen_settings(model: Any) -> tuple[Note, ...]:
    if "generate" not in vars(model):
        return ()
    message = (
        "The patch replaces generate. Any sampler settings or stops that it passes on were not compared."
    )
    return (Note("sampling", message),)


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
