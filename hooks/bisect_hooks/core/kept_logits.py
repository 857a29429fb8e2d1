"""Each step's logits, kept until the engine has said which tokens it chose. Those of a long run wait on disk."""

from __future__ import annotations

import os
from pathlib import Path
from tempfile import SpooledTemporaryFile

import numpy as np

IN_MEMORY_BYTES = 32 << 20

Step = tuple[int, int, int]  # request, sequence, step


class KeptLogits:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._file: SpooledTemporaryFile[bytes] | None = None
        self._places: dict[Step, tuple[int, int, np.dtype]] = {}  # the first byte, the bytes, and their type

    def put(self, step: Step, logits: np.ndarray) -> None:
        if self._file is None:
            self._file = SpooledTemporaryFile(IN_MEMORY_BYTES, dir=self._folder)  # noqa: SIM115 (`clear` closes it)
        self._places[step] = self._file.seek(0, os.SEEK_END), logits.nbytes, logits.dtype
        self._file.write(logits.tobytes())

    def get(self, step: Step) -> np.ndarray | None:
        if self._file is None or step not in self._places:
            return None
        start, size, dtype = self._places[step]
        self._file.seek(start)
        return np.frombuffer(self._file.read(size), dtype)

    def clear(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._places = None, {}
