"""Digests that tell whether the ranks' copies of a checkpoint are the same, without reading them whole."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from bisect_hooks.core.mapping import origin_of, release
from bisect_hooks.core.model_files import weight_files
from bisect_hooks.core.tensorfile import TensorFile

_SAMPLE = 256  # values of each weight; training changes nearly all of them
_BLOCK = 1 << 20  # values that are read at a time


def sample_digest(checkpoint: Path) -> str:
    """Of where each weight lies, and of its first values."""
    digest = hashlib.sha256()
    for file, key, values in _weights(checkpoint):
        origin = origin_of(values)
        offset = origin[1] if origin else None
        digest.update(repr((file.path.name, key, file.code(key), values.shape, offset)).encode())
        digest.update(values.reshape(-1)[:_SAMPLE].tobytes())
        release(values)
    return digest.hexdigest()


def layers_digest(checkpoint: Path, layers: Collection[int | None]) -> str:
    """Of every value in these layers. None stands for the weights outside the layers."""
    digest = hashlib.sha256()
    for _, key, values in _weights(checkpoint):
        if _layer_of(key) in layers:
            for block in np.array_split(values.reshape(-1), values.size // _BLOCK + 1):
                digest.update(block.tobytes())
                release(block)
    return digest.hexdigest()


def _layer_of(key: str) -> int | None:
    """Its place in whichever stack it belongs to. An expert's number comes later in a name."""
    return next((int(word) for word in key.split(".") if word.isdecimal()), None)


def _weights(checkpoint: Path) -> Iterator[tuple[TensorFile, str, np.ndarray]]:
    for file in map(TensorFile, weight_files(checkpoint)):
        for key in sorted(file.shapes):
            if file.code(key) in ("F32", "F16", "BF16"):
                yield file, key, file[key]
