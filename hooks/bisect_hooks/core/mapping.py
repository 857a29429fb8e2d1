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
from typing import BinaryIO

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
            size = os.fstat(file.fileno()).st_size
            if size == 0:
                raise ValueError("an empty file cannot be mapped")
            self._address = _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if self._address == _FAILED:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            memory = (ctypes.c_ubyte * size).from_address(self._address)
            weakref.finalize(memory, _LIBC.munmap, self._address, size).atexit = False
            self.data = memoryview(memory).cast("B").toreadonly()

        def release(self) -> None:
            """Give the pages read so far back to the system. Views stay valid."""
            _LIBC.madvise(self._address, len(self.data), mmap.MADV_DONTNEED)
