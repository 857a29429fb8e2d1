"""From a side's settings to the library's own arguments."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.files import read_json, require_no_bom
from bisect_hooks.core.settings import COMMON, Settings, family, nearest_key, nested
from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder.config import override, read_dequantized_spec, text_config
from bisect_hooks.engines import engine_info


def read_config(settings: Settings) -> tuple[Spec, dict[str, Any]]:
    """The Spec as the config means it, and the overrides of the parsed config that carry out `config.KEY`."""
    folder = Path(settings["model"])
    if not (folder / "config.json").is_file():
        raise Refusal(
            f"{folder} has no config.json. Give the {settings['engine']} engine a checkpoint folder or a hub id."
        )
    require_no_bom(folder)
    written = read_json(folder / "config.json")
    edited = override(written, family(settings, "config."))
    spec, plain = read_dequantized_spec(edited), text_config(written)
    if edited == plain:
        return spec, {}
    before = _as_parsed(plain)
    changed = {key: value for key, value in _as_parsed(edited).items() if before.get(key) != value}
    return spec, {"text_config": changed} if "text_config" in written else changed


def _as_parsed(config: dict[str, Any]) -> dict[str, Any]:
    """A config is overridden after transformers has parsed it, when `rope_theta` and its like no longer count."""
    kind = config.get("model_type")
    if kind not in CONFIG_MAPPING:
        return config
    try:
        return CONFIG_MAPPING[kind].from_dict(copy.deepcopy(config)).to_dict()
    except Exception as error:  # its validators raise kinds of their own
        raise Refusal(
            f"transformers cannot read the config: {first_line(error)}. Check this side's config settings."
        ) from error


def own_arguments(
    settings: Settings, library: str, known: Collection[str], unsupported: Mapping[str, Any]
) -> dict[str, Any]:
    """The keys that are the library's own, with `a.b=1` as a table.

    `unsupported` are the arguments that we cannot follow, each with the value that switches it off.
    """
    declared = (*COMMON, *engine_info(settings["engine"]).settings)
    ours = {setting.key.rstrip(".") for setting in declared} - {"dtype"}
    flat = {key: value for key, value in settings.items() if key.split(".")[0] not in ours}
    arguments = nested(flat | family(settings, "engine_args."))
    for key in arguments.keys() - set(known):
        nearest = nearest_key(key, known)
        raise Refusal(f"{library} has no argument {key}. Did you mean {nearest}?")
    for key, off in unsupported.items():
        if arguments.get(key, off) != off:
            raise Refusal(f"The {settings['engine']} engine cannot follow a run with {key}. Leave it out.")
    return arguments
