"""Reads a model's JSON files, and refuses the files that people often have in place of the real ones."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal

MAX_JSON_BYTES = 64 << 20


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device would be read for ever
            raise ValueError("not a plain file")
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"over the limit of {MAX_JSON_BYTES >> 20} MB")
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict):
            raise ValueError("not an object")
    except OSError as error:
        raise Refusal(f"{path} cannot be read ({error.strerror}). Name a checkpoint's folder.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
    return data


def shard_names(index: Path) -> list[str]:
    """The files that a `model.safetensors.index.json` lists."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise Refusal(f"{index} is damaged: it lists no weights. Copy or download it again.")
    return sorted(set(map(str, shards.values())))


def require_no_bom(folder: Path) -> None:
    """For engines whose library reads these files itself, and fails on such a one or silently skips it."""
    for path in sorted(path for path in folder.glob("*config.json") if path.is_file()):
        with path.open("rb") as file:
            if file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise Refusal(
                    f"{path} starts with a byte-order mark, which this engine's library cannot read. "
                    "Save it as UTF-8 without BOM."
                )


def require_no_lfs_pointer(path: Path, start: bytes) -> None:
    """`start` is at least the file's first 32 bytes. A clone without Git LFS has such a note for each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
