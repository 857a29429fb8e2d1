"""Makes standard output and error harmless: no closed pipe or narrow encoding changes the exit status."""

from __future__ import annotations

import errno
import io
import os
import stat
import sys
from typing import Any, TextIO

_CLOSED = (errno.EPIPE, errno.EINVAL, errno.EBADF)  # Windows says EINVAL for a closed pipe


class _Forgiving:
    """A stream that drops what it is given once its reader has gone, as after `| head` or a closed terminal."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return _Forgiving(self._stream.buffer) if name == "buffer" else getattr(self._stream, name)

    def write(self, data: Any) -> int:
        try:
            return self._stream.write(data)
        except OSError as error:
            self._give_up(error)
            return len(data)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        hung_up = error.errno == errno.EIO and stat.S_ISCHR(os.fstat(self._stream.fileno()).st_mode)
        # What is still buffered would fail again as Python exits, and turn the status into 120.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
        if error.errno not in _CLOSED and not hung_up:
            raise error


def harden_streams() -> None:
    sys.stdout, sys.stderr = _hardened(sys.stdout), _hardened(sys.stderr)


def _hardened(stream: TextIO | None) -> Any:
    if stream is None:  # closed before the command started
        return io.TextIOWrapper(io.BytesIO(), errors="backslashreplace")
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return _Forgiving(stream)
