"""The structs of a build, read from the `llama.h` that came with it, so that a new field needs no change here."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import Any

Fields = list[tuple[str, Any]]  # names and C types

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DECLARATION = re.compile(r"(.*\W)(\w+)", re.DOTALL)
_SCALARS = {
    "bool": ctypes.c_uint8,
    "int": ctypes.c_int32,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}


def find_header(library: Path) -> Path | None:
    """An installation has it beside `lib/`; a source tree and llama-cpp-python, two or three folders up."""
    folders = library.resolve().parents[:4] if library.is_absolute() else ()
    places = (folder / inside / "llama.h" for folder in folders for inside in (".", "include"))
    return next(filter(Path.is_file, places), None)


def read_struct(header: Path, name: str) -> Fields:
    """Its fields up to the first whose size is not known. Those that follow are never touched."""
    text = _COMMENT.sub("", header.read_text(encoding="utf-8", errors="replace"))
    body = re.search(rf"struct\s+{name}\s*\{{([^{{}}]*)", text)
    fields: Fields = []
    for declaration in body[1].split(";") if body else ():
        parts = _DECLARATION.fullmatch(declaration.strip())
        type = _type_of(parts[1].strip()) if parts else None
        if parts is None or type is None:
            break
        fields.append((parts[2], type))
    return fields


def _type_of(words: str) -> Any:
    if re.search(r"[,#(]", words):
        return None
    if words.endswith(("*", "_callback")):
        return ctypes.c_void_p
    return ctypes.c_int32 if words.startswith("enum") else _SCALARS.get(words)
