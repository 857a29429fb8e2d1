"""The names of a split GGUF's files. It imports nothing of llama.cpp, since the command downloads them."""

from __future__ import annotations

import re

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def split_parts(name: str) -> list[str]:
    """All the parts, in order, from the name of any. A file that is not split is its only part."""
    split = _SPLIT.fullmatch(name)
    if split is None or not int(split[2]):
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]
