"""Finds the user's libllama."""

from __future__ import annotations

import ctypes.util
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bisect_hooks.core.errors import Refusal

_NAMES = ("libllama.so", "libllama.so.0", "libllama.dylib", "llama.dll", "libllama.dll")
_INSIDE = (".", "lib", "lib64", "bin", "bin/Release", "build/bin", "build/bin/Release", "Library/bin")
_PROGRAMS = ("llama-cli", "llama-server", "llama")
_HOW = "Build llama.cpp with -DBUILD_SHARED_LIBS=ON, or run `conda install -c conda-forge llama.cpp`."


def locate(given: str | None) -> str:
    """A path, or a bare name that the system's loader knows."""
    if given is not None:
        path = Path(given).expanduser()
        if found := path if path.is_file() else _under(path):
            return str(found.absolute())
        raise Refusal(f"There is no libllama at {given}. Set library= to the file, or to its folder. {_HOW}")
    for folder in _folders():
        if found := _under(folder):
            return str(found)
    if name := ctypes.util.find_library("llama"):
        return name
    binding = importlib.util.find_spec("llama_cpp")
    if binding and binding.origin and (found := _under(Path(binding.origin).parent)):
        return str(found)
    raise Refusal(f"No libllama was found on this system. Name one with -s library=PATH. {_HOW}")


def files_of_build(library: str) -> list[Path]:
    """The library, ggml's beside it, and the programs by which it is found, whose links an upgrade moves."""
    path = Path(library)
    programs = map(Path, filter(None, map(shutil.which, _PROGRAMS)))
    beside = []
    if path.is_absolute():
        folder = path.parent
        beside = [path, *folder.glob("*ggml*"), *folder.glob("*mtmd*"), *folder.parent.glob("bin/*ggml*")]
    return [file for file in (*beside, *programs) if file.is_file() and os.access(file, os.R_OK)]


def toolkit_folders() -> list[Path]:
    """Where CUDA and HIP keep their DLLs on Windows. CUDA 13 has them one folder deeper."""
    roots = filter(os.path.isabs, (os.environ.get(variable, "") for variable in ("CUDA_PATH", "HIP_PATH")))
    folders = (Path(root, inside) for root in roots for inside in ("bin", "bin/x64"))
    return [folder for folder in folders if folder.is_dir()]


def _folders() -> Iterator[Path]:
    for program in filter(None, map(shutil.which, _PROGRAMS)):
        yield from Path(program).resolve().parents[:2]
    yield Path(sys.prefix)
    for variable in ("CONDA_PREFIX", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"):
        # A relative entry would load code from whatever folder the command is run in.
        yield from map(Path, filter(os.path.isabs, os.environ.get(variable, "").split(os.pathsep)))


def _under(folder: Path) -> Path | None:
    paths = (folder / inside / name for inside in _INSIDE for name in _NAMES)
    return next(filter(os.path.isfile, paths), None)
