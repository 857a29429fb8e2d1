"""A PEFT folder, checked before any library opens it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.core.tensorfile import TensorFile

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def is_adapter(folder: Path) -> bool:
    """Beside a checkpoint's own weights, an adapter is for the engine's library to find."""
    return (folder / CONFIG).is_file() and not any(folder.glob("model*.safetensors*"))


def read_adapter_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise Refusal(f"{folder} has no {CONFIG}. Give the folder that PEFT's save_pretrained wrote.")
    return read_json(path)


def open_adapter(folder: Path) -> tuple[dict[str, Any], TensorFile]:
    config = read_adapter_config(folder)
    if config.get("megatron_config") or config.get("peft_type") == "XLORA":
        raise Refusal(
            f"{folder} would have PEFT load further code or files. If you trust it, load it in a patch."
        )
    if not (folder / WEIGHTS).is_file():
        raise Refusal(
            f"{folder} has no {WEIGHTS}. Pickled weights (.bin) can run code and are never opened: "
            "convert them to safetensors."
        )
    return config, TensorFile(folder / WEIGHTS)
