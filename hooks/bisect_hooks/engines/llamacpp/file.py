"""A GGUF's metadata and tensors. ggml reads the header: the gguf package takes many seconds over a vocabulary."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.core.errors import Refusal, if_it_crashes
from bisect_hooks.core.files import require_no_lfs_pointer
from bisect_hooks.engines.llamacpp.layouts import GgufInit
from bisect_hooks.engines.llamacpp.library import Library
from bisect_hooks.engines.llamacpp.naming import name_tensors
from bisect_hooks.engines.llamacpp.splits import split_parts

# numpy's type for each of GGUF's that is a number.
_NUMBERS = {
    0: "u1",
    1: "i1",
    2: "u2",
    3: "i2",
    4: "u4",
    5: "i4",
    6: "f4",
    7: "?",
    10: "u8",
    11: "i8",
    12: "f8",
}
_STRING, _ARRAY = 8, 9
_AGAIN = "Download or convert it again."


@dataclass(frozen=True)
class Stored:
    type: str  # F16, Q4_K, ...
    shape: tuple[int, ...]  # outermost axis first
    data: np.ndarray  # bytes, mapped from the file


class GgufFile:
    """With all its parts, if it is split. The vocabulary's arrays are left out of `metadata`."""

    def __init__(self, library: Library, path: Path) -> None:
        self._library = library
        self.tensors: dict[str, Stored] = {}
        self.path, *others = (path.parent / name for name in split_parts(path.name))
        self.metadata = self._read(self.path)
        for other in others:
            self._read(other)
        self.architecture = str(self.metadata.get("general.architecture"))
        self.names = name_tensors(self.architecture, self.tensors)

    def _read(self, path: Path) -> dict[str, Any]:
        _check_start(path)
        library, tensors = self._library, ctypes.c_void_p()
        if_it_crashes(f"{path} has a header that llama.cpp cannot read. {_AGAIN}")
        header = library.gguf_init_from_file(os.fsencode(path), GgufInit(True, ctypes.pointer(tensors)))
        if not header:
            raise Refusal(f"{path} is cut short or damaged ({library.complaint()}). {_AGAIN}")
        try:
            self._map_tensors(path, header, tensors)
            keys = [library.gguf_get_key(header, index) for index in range(library.gguf_get_n_kv(header))]
            values = {key.decode(errors="replace"): self._value(header, i, key) for i, key in enumerate(keys)}
        finally:
            library.gguf_free(header)
            library.ggml_free(tensors)
            if_it_crashes(None)
        return {key: value for key, value in values.items() if value is not None}

    def _map_tensors(self, path: Path, header: int, tensors: ctypes.c_void_p) -> None:
        library, data = self._library, np.asarray(np.memmap(path, np.uint8, "r"))
        for index in range(library.gguf_get_n_tensors(header)):
            name = library.gguf_get_tensor_name(header, index)
            tensor = library.ggml_get_tensor(tensors, name)
            start = library.gguf_get_data_offset(header) + library.gguf_get_tensor_offset(header, index)
            end, text = start + library.ggml_nbytes(tensor), name.decode(errors="replace")
            if end > len(data):
                raise Refusal(
                    f"{path} is cut short: it ends at byte {len(data):,}, before all of {text}. {_AGAIN}"
                )
            shape = tuple(reversed(tensor.contents.ne))
            while len(shape) > 1 and shape[0] == 1:
                shape = shape[1:]
            self.tensors[text] = Stored(library.type_name(tensor.contents.type), shape, data[start:end])

    def _value(self, header: int, index: int, key: bytes) -> Any:
        library = self._library
        kind = library.gguf_get_kv_type(header, index)
        if kind == _STRING:
            return library.gguf_get_val_str(header, index).decode(errors="replace")
        if kind != _ARRAY:
            return _numbers(library.gguf_get_val_data(header, index), kind, 1)[0]
        kind = library.gguf_get_arr_type(header, index)
        if kind not in _NUMBERS or key.startswith(b"tokenizer."):
            return None
        return _numbers(library.gguf_get_arr_data(header, index), kind, library.gguf_get_arr_n(header, index))


def _numbers(address: int, kind: int, count: int) -> list[Any]:
    dtype = np.dtype(_NUMBERS[kind])
    values = np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype)
    # The shortest decimal for a float32, so that an epsilon of 1e-05 reads as it was written.
    return [float(str(value)) for value in values] if dtype.kind == "f" else values.tolist()


def _check_start(path: Path) -> None:
    if path.is_dir():
        raise Refusal(f"{path} is a folder, and llama.cpp runs a .gguf file. Convert the checkpoint first.")
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise Refusal(f"{path} cannot be read ({error.strerror}). {_AGAIN}") from None
    require_no_lfs_pointer(path, start)
    if not start.startswith(b"GGUF"):
        what = f"starts with {start[:8]!r}" if start else "is empty"
        raise Refusal(f"{path} is not a GGUF file: it {what}. {_AGAIN}")
