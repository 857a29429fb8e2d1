"""Whether the built-in decoder can run a checkpoint, which decides its default engine."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

from bisect_cli.case.paths import HUB_ID
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.decoder.config import read_spec, text_config
from bisect_hooks.decoder.families import FAMILIES


def decoder_lacks(model: str) -> bool:
    """False too where the config cannot be read: the default engine then says what is wrong with it."""
    from bisect_hooks.modules.adapter_files import CONFIG, is_adapter  # late, since it imports numpy

    path = Path(model) / "config.json" if Path(model).is_dir() else _on_the_hub(model, "config.json")
    if is_adapter(path.parent) if path else _on_the_hub(model, CONFIG):
        return True
    try:
        config = read_json(path) if path else {}
        kind = text_config(config).get("model_type")
        if path and _has_no_decoder(config, model, path):
            return True
        return isinstance(kind, str) and (kind not in FAMILIES or bool(read_spec(config).unsupported))
    except Refusal:
        return False


def _has_no_decoder(config: dict[str, Any], model: str, path: Path) -> bool:
    """A language model's layers may end in a classifier, or in pooling."""
    if re.search("Classification|QuestionAnswering", str(config.get("architectures"))):
        return True
    return (path.parent / "modules.json").is_file() or bool(_on_the_hub(model, "modules.json"))


@functools.cache
def _on_the_hub(model: str, name: str) -> Path | None:
    match = HUB_ID.fullmatch(model)
    if match is None or match["file"] or ".." in model or Path(model).is_dir():
        return None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        found = try_to_load_from_cache(match["repo"], name, revision=match["revision"])
        found = found or hf_hub_download(match["repo"], name, revision=match["revision"])
    except Exception:  # of several libraries; fetching the model will meet it again, and explain it
        return None
    return Path(found) if isinstance(found, str) else None
