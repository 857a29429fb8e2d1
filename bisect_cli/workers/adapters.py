"""A PEFT folder as a side: its base model, with the adapter and any tokenizer that came with it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from bisect_cli.case.paths import HUB_ID, is_network_path
from bisect_cli.errors import NoVerdict, refusal_as_no_verdict, refused
from bisect_cli.progress import Progress
from bisect_cli.workers.models import resolve
from bisect_hooks.core.settings import Settings
from bisect_hooks.engines import engine_info
from bisect_hooks.modules.adapter_files import CONFIG, is_adapter, read_adapter_config

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def with_base(settings: Settings, progress: Progress) -> dict[str, Any]:
    """`settings` name local paths, and so does the result."""
    local, info = dict(settings), engine_info(settings["engine"])
    if info.needs_model and local.get("model") and is_adapter(folder := Path(local["model"])):
        if not any(setting.key == "adapter" for setting in info.settings):
            raise refused(
                f"{folder} is an adapter, which the {info.name} engine cannot run. Use engine=torch."
            )
        if "adapter" in local:
            raise refused(
                f"{folder} is an adapter already. Give its base as the model, or leave adapter out."
            )
        local |= {"model": str(_base_of(folder, progress)), "adapter": str(folder)}
    if "adapter" in local and any(Path(local["adapter"], name).is_file() for name in _TOKENIZERS):
        local.setdefault("tokenizer", local["adapter"])
    return local


def _base_of(folder: Path, progress: Progress) -> Path:
    with refusal_as_no_verdict():
        config = read_adapter_config(folder)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    way_out = f"Give the base model as the side, with adapter={folder}."
    if not isinstance(name, str) or not name.isprintable() or is_network_path(name):
        raise refused(f"{folder / CONFIG} names no base model. {way_out}")
    for start in (Path.cwd(), folder.parent, folder) if name else ():
        if os.path.isfile(start / name / "config.json") and not is_adapter(start / name):
            return (start / name).absolute()
    if not HUB_ID.fullmatch(name):
        raise refused(f"The base model that {folder / CONFIG} names, '{name}', is not here. {way_out}")
    try:
        return resolve(f"{name}@{revision}" if revision else name, progress=progress)
    except NoVerdict as error:
        raise refused(f"The adapter's base model cannot be had. {error} {way_out}") from None
