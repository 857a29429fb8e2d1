"""Maps a file into memory without keeping it open.

Python's `mmap` holds a descriptor for as long as the map lives. A trace may have thousands of parts, and macOS
allows a process 256 open files. Windows has no such limit.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

_LARGE = 1 << 17  # bytes in an array that is worth looking up
_FOLIO = 2 << 20  # the system may map this much round a page that is read


@dataclass(frozen=True)
class _Map:
    address: int
    size: int
    path: Path
    stamp: str  # tells this state of this file from others


_maps: dict[int, _Map] = {}  # by address

if sys.platform == "win32":

    class MappedFile:
        def __init__(self, file: BinaryIO) -> None:
            self.data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

        def release(self) -> None:
            """Windows takes the pages back by itself."""

else:
    _ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    _LIBC = ctypes.CDLL(None, use_errno=True)
    _LIBC.mmap.argtypes, _LIBC.mmap.restype = (_ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_long), _ADDRESS
    _LIBC.munmap.argtypes = (_ADDRESS, _SIZE)
    _LIBC.madvise.argtypes = (_ADDRESS, _SIZE, _INT)
    _FAILED = _ADDRESS(-1).value

    class MappedFile:
        """`data` is read-only. The map lasts as long as any view of it, even if the file is deleted."""

        def __init__(self, file: BinaryIO) -> None:
            status = os.fstat(file.fileno())
            size = status.st_size
            if size == 0:
                raise ValueError("an empty file cannot be mapped")
            self._address = _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if self._address == _FAILED:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            memory = (ctypes.c_ubyte * size).from_address(self._address)
            weakref.finalize(memory, _unmap, self._address, size).atexit = False
            stamp = f"{status.st_ino}:{size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
            _maps[self._address] = _Map(self._address, size, Path(file.name), stamp)
            self.data = memoryview(memory).cast("B").toreadonly()

        def release(self) -> None:
            """Give the pages read so far back to the system. Views stay valid."""
            _LIBC.madvise(self._address, len(self.data), mmap.MADV_DONTNEED)

    def _unmap(address: int, size: int) -> None:
        del _maps[address]
        _LIBC.munmap(address, size)


def release(values: np.ndarray) -> None:
    """If it is a large view of a file, give its pages back to the system. It stays valid."""
    if sys.platform != "win32" and (found := _map_of(values)):
        address, size = found.address, found.size
        start = values.ctypes.data
        stop = start + sum((count - 1) * step for count, step in zip(values.shape, values.strides))
        start, stop = (
            max(start // _FOLIO * _FOLIO, address),
            min((stop // _FOLIO + 1) * _FOLIO, address + size),
        )
        _LIBC.madvise(start, max(stop - start, 0), mmap.MADV_DONTNEED)


def place_of(values: np.ndarray) -> str | None:
    """For a large view of a file: words that are the same in any process, for as long as the file is."""
    if not (found := _map_of(values)):
        return None
    offset = values.ctypes.data - found.address
    return f"{found.stamp} {offset} {values.shape} {values.strides} {values.itemsize}"


def origin_of(values: np.ndarray) -> tuple[Path, int] | None:
    """For a large view of a file: that file, and the byte at which the view starts."""
    found = _map_of(values)
    return (found.path, values.ctypes.data - found.address) if found else None


def _map_of(values: np.ndarray) -> _Map | None:
    if not isinstance(values, np.ndarray) or values.nbytes < _LARGE:
        return None
    start = values.ctypes.data
    return next((each for each in _maps.copy().values() if 0 <= start - each.address < each.size), None)
