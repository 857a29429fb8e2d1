"""Makes `generate` greedy and endless, and leaves the rest of the model's generation config alone."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.generation import configuration_utils, utils

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.model_files import read_model_files
from bisect_hooks.core.sampling import ENDINGS, LOOPS, in_effect, malformed
from bisect_hooks.core.types import ModelFiles, Note, Tokens

# Each of these would end the loop early or choose another loop. The least lengths act only through the stop tokens.
_SWITCHED_OFF = (
    "eos_token_id",
    "forced_decoder_ids",
    *(key for key in ENDINGS if not key.startswith("min_")),
    *LOOPS,
)
_LOOKUP = "prompt_lookup_num_tokens"  # the one loop among them that can be followed


@dataclass(frozen=True)
class Greedy:
    arguments: dict[str, Any]  # for `generate`
    stop_ids: Tokens  # at which the model would have stopped
    generation: dict[str, Any]  # what it would have done with its logits


def make_greedy(model: Any, folder: Path, cache: str, vocab: int) -> Greedy:
    """Edits the generation config, which old releases fall back on."""
    config, files = model.generation_config, read_model_files(folder)
    stop_ids, generation = _stop_ids(config), _generation_of(config, files)
    pads = (config.pad_token_id, *stop_ids, 0)
    arguments: dict[str, Any] = {
        "do_sample": False,
        "num_beams": 1,
        "num_return_sequences": 1,
        "pad_token_id": next(pad for pad in pads if isinstance(pad, int) and 0 <= pad < vocab),
    }
    lookup = getattr(config, _LOOKUP, None)
    if lookup and files and lookup != files.generation.get(_LOOKUP):  # a patch has asked for it
        arguments[_LOOKUP] = lookup
        generation.pop(_LOOKUP, None)
    config._from_model_config = False  # or it would be made anew from the model's config
    for name in _SWITCHED_OFF:
        if hasattr(config, name):
            setattr(config, name, None)
    if hasattr(config, "disable_compile"):  # hooks cannot run inside a compiled step
        config.disable_compile = True
    if cache != "default":
        arguments["use_cache"] = cache != "none"
        config.cache_implementation = _cache_implementation(cache)
    return Greedy(arguments, stop_ids, generation)


def unseen_settings(model: Any) -> tuple[Note, ...]:
    if "generate" not in vars(model):
        return ()
    message = (
        "The patch replaces generate. Any sampler settings or stops that it passes on were not compared."
    )
    return (Note("sampling", message),)


def _stop_ids(config: Any) -> Tokens:
    ids = config.eos_token_id
    if ids is None:
        return ()
    return (ids,) if isinstance(ids, int) else tuple(ids)


def _generation_of(config: Any, files: ModelFiles | None) -> dict[str, Any]:
    generation = in_effect(vars(config))
    if key := malformed(generation):
        raise Refusal(f"The model's generation config has a {key} that cannot be used. Correct it.")
    for key in LOOPS:
        if key in generation and files and key not in files.generation and key != _LOOKUP:
            raise Refusal(
                f"The patch sets {key}, and the loop that this chooses cannot be followed. Take it out."
            )
    return generation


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
