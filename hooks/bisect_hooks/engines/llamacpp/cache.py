"""The real KV cache by position, from the state that llama.cpp saves for a sequence. No hook is needed."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_hooks.core.spec import Spec
from bisect_hooks.engines.llamacpp.library import Library
from bisect_hooks.engines.llamacpp.numbers import decode, type_number

SMALLEST_ROTATION = 64


@dataclass(frozen=True)
class Entry:
    layer: int
    tensor: str
    positions: np.ndarray
    values: np.ndarray  # [position, channel]
    type: str
    rotation: int  # the size of the Hadamard matrix that the values were turned by, if the state says so


class _Misread(Exception):
    """The bytes do not have the form that was tried."""


class _Cursor:
    def __init__(self, data: np.ndarray) -> None:
        self.rest = data

    def take(self, size: int) -> np.ndarray:
        _expect(size <= len(self.rest))
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def numbers(self, codes: str) -> tuple[int, ...]:
        return struct.unpack(f"={codes}", self.take(struct.calcsize(f"={codes}")).tobytes())


def _expect(condition: bool) -> None:
    if not condition:
        raise _Misread


def read_cache(
    library: Library, context: int, sequence: int, spec: Spec, types: Sequence[str]
) -> list[Entry] | None:
    """`types` are those of the keys and the values. None if the state has a form that is not known."""
    data = np.empty(library.llama_state_seq_get_size(context, sequence), np.uint8)
    data = data[: library.llama_state_seq_get_data(context, data.ctypes.data, data.size, sequence)]
    # Later builds put a count of streams before each cache, then a two-word header before all, and then
    # the sizes of each cache's rotations.
    # Only the right guess agrees with every size on the way and ends at the last byte.
    for header, streams, rotations in itertools.product((8, 0), (True, False), (True, False)):
        cursor = _Cursor(data[header:])
        try:
            entries = [
                entry
                for layers in _caches(spec)
                for entry in _entries(cursor, streams, rotations, layers, spec, types)
            ]
        except _Misread:
            continue
        if not len(cursor.rest):
            return entries
    return None


def _caches(spec: Spec) -> list[list[int]]:
    """Layers that slide have a second cache."""
    full = [index for index, layer in enumerate(spec.layers) if not layer.window]
    sliding = [index for index, layer in enumerate(spec.layers) if layer.window]
    return [full, sliding] if sliding else [full]


def _entries(
    cursor: _Cursor, streams: bool, rotations: bool, layers: Sequence[int], spec: Spec, types: Sequence[str]
) -> Iterator[Entry]:
    _expect(not streams or cursor.numbers("I") == (1,))
    (cells,) = cursor.numbers("I")
    _expect(cells > 0)
    positions = np.empty(min(cells, len(cursor.rest)), np.int64)
    for cell in range(cells):
        positions[cell], owners = cursor.numbers("iI")
        cursor.take(4 * owners)
    transposed, count = cursor.numbers("II")
    _expect(count == len(layers) and transposed in (0, 1))
    sizes = dict(zip(("k_cache", "v_cache"), cursor.numbers("II") if rotations else (0, 0)))
    order, width = np.argsort(positions), spec.kv_heads * spec.head_dim
    for (tensor, type), layer in itertools.product(zip(("k_cache", "v_cache"), types), layers):
        _expect(cursor.numbers("i") == (type_number(type),))
        if tensor == "v_cache" and transposed:
            size, channels = cursor.numbers("II")
            _expect(channels == width)
            values = decode(cursor.take(size * width * cells), type, (width, cells)).T
        else:
            values = decode(cursor.take(cursor.numbers("Q")[0] * cells), type, (cells, -1))
            _expect(values.shape[1] == width)
        yield Entry(layer, tensor, positions[order], values[order], type, sizes[tensor])


def unrotate(values: np.ndarray, size: int) -> np.ndarray:
    """Recent builds spread outliers with a Hadamard matrix before they quantise. It is its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    # Not a matrix product: BLAS rounds a row differently as the cache grows, and it would seem to have changed.
    turned = np.einsum("rk,kc->rc", values.reshape(-1, size), matrix / np.float32(size**0.5))
    return turned.reshape(values.shape)
