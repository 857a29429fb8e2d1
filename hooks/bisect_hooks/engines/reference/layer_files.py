"""The folders in which the reference is handed some of a side's weights, with one file for each layer."""

from __future__ import annotations

from pathlib import Path

from bisect_hooks.core.tensorfile import TensorFile


def layer_file(folder: str | None, layer: int | None) -> TensorFile | None:
    """`folder` is `Replaying.weights` or `Replaying.adapted`. Not every layer has a file there."""
    if folder is None:
        return None
    path = Path(folder) / f"{layer}.safetensors"
    return TensorFile(path) if path.is_file() else None
