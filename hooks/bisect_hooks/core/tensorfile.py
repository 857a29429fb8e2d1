"""Safetensors files with numpy alone.

A side's interpreter may lack the safetensors library, and that library's numpy interface has no bfloat16.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import require_no_lfs_pointer
from bisect_hooks.core.mapping import MappedFile

MAX_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "BOOL": "?",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U32": "<u4",
    "U8": "u1",
}
_CODES = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}


def write_tensors(path: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    # Widest types first, so that every array is aligned without padding, which the format forbids.
    stored = sorted(arrays, key=lambda key: -arrays[key].itemsize)
    spans = {}
    for key in stored:
        spans[key] = [offset, offset + arrays[key].nbytes]
        offset += arrays[key].nbytes
    for key, array in arrays.items():
        header[key] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": spans[key]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in stored:
            file.write(np.ascontiguousarray(arrays[key]).reshape(-1).view(np.uint8).data)


class TensorFile:
    """A file mapped into memory. Its header is checked at once; arrays are read-only views."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.exists() and not path.is_file():  # a pipe or a device would be read for ever
                raise ValueError
            with open(path, "rb") as file:
                start = file.read(32)
                require_no_lfs_pointer(path, start)
                self._mapped = MappedFile(file)
            self._map = self._mapped.data
            self._read_header(int.from_bytes(start[:8], "little"))
        except OSError as error:
            raise Refusal(f"{path} cannot be read ({error.strerror}). Copy or download it again.") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Refusal(f"{path} is cut short or damaged. Copy or download it again.") from None

    def _read_header(self, length: int) -> None:
        self._data, self.size = 8 + length, len(self._map)
        left = self.size - self._data  # arrays that overlap would make a small file a large one
        if length > MAX_HEADER or self._data > len(self._map):
            raise ValueError
        header = json.loads(bytes(self._map[8 : self._data]))
        self.metadata = {key: str(text) for key, text in (header.pop("__metadata__", None) or {}).items()}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[str, int]] = {}
        for key, entry in header.items():
            (start, end), shape, code = entry["data_offsets"], tuple(entry["shape"]), entry["dtype"]
            if len(shape) > 8 or not all(type(n) is int and 0 <= n < 2**48 for n in (start, end, *shape)):
                raise ValueError
            size = math.prod(shape) * np.dtype(_DTYPES[code]).itemsize if code in _DTYPES else end - start
            left -= size
            if end - start != size or self._data + end > self.size or size < 0 or left < 0:
                raise ValueError
            self.shapes[key], self._places[key] = shape, (code, start)

    def __getitem__(self, key: str) -> np.ndarray:
        code = self.code(key)
        if code not in _DTYPES:
            raise Refusal(f"{self.path} stores {key} as {code}. Use a float32, float16 or bfloat16 file.")
        return self.viewed_as(key, _DTYPES[code])

    def viewed_as(self, key: str, dtype: type | str) -> np.ndarray:
        """For a caller that has a type which numpy lacks."""
        shape, start = self.shapes[key], self._data + self._places[key][1]
        return np.frombuffer(self._map, dtype, math.prod(shape), start).reshape(shape)

    def code(self, key: str) -> str:
        """The format's own name for the array's type, such as BF16."""
        return self._places[key][0]

    def release(self) -> None:
        """Give the pages read so far back to the system. Views stay valid."""
        self._mapped.release()
