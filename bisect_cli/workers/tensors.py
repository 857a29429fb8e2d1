"""Arrays that the command hands to a worker, as a safetensors file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from bisect_cli.cache_root import cache_root
from bisect_cli.errors import NoVerdict


def save_tensors(
    path: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> None:
    typed = {name: np.asarray(_typed(array), order="C") for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(typed, path, dict(metadata) if metadata else None)
    except safetensors.SafetensorError as error:
        raise NoVerdict(
            f"A file cannot be written in {cache_root()} ({error}). Free some space, or set BISECT_CLI_CACHE."
        ) from None


def _typed(array: np.ndarray) -> np.ndarray:
    """As everywhere here, an array of uint16 holds the bits of bfloat16."""
    if array.dtype != np.uint16:
        return array
    import ml_dtypes  # takes half a second, and most runs hand over no such array

    return array.view(ml_dtypes.bfloat16)
