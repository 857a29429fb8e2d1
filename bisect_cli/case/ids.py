"""Reads token ids: as lists, as a tokenizer returns them, and as Python prints them."""

from __future__ import annotations

import re
from typing import Any

from bisect_cli.case.values import as_int, shown
from bisect_cli.errors import CaseError

MAX_PROMPT_TOKENS = 1 << 21
MAX_TOKEN_ID = (1 << 31) - 1

_SCALAR = re.compile(r"\b(?:np\.u?int\d+|tensor)\((\d+)\)")
# `torch.tensor([[1, 2]], device='cpu')` and its like. The first group is the list.
_ARRAY = re.compile(r"\b[A-Za-z][\w.]{0,40}\(\s*(\[[-\d\s,.\[\]]*\])(?:[^()]|\([^()]*\)){0,200}\)")


def without_arrays(printed: str) -> str:
    """Python's print of tensors or arrays, with each as a plain list."""
    return _ARRAY.sub(r"\1", _SCALAR.sub(r"\1", printed))


def id_rows(value: Any, mask: Any = None) -> list[tuple[int, ...]]:
    """The ids of each sequence of a batch, or of the only one, less those that `mask` marks as padding."""
    rows = _rows(value)
    if mask is None:
        return rows
    masks = _rows(mask)
    if list(map(len, masks)) != list(map(len, rows)) or any(max(marks) != 1 for marks in masks):
        raise CaseError("attention_mask needs a 0 or a 1 for each token id, and a 1 in every sequence.")
    return [tuple(id for id, kept in zip(row, marks) if kept) for row, marks in zip(rows, masks)]


def _rows(value: Any) -> list[tuple[int, ...]]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        value = [_words(row) for row in re.split(r"\]\s*,?\s*\[", without_arrays(value))]
    if not isinstance(value, list | tuple):
        value = [value]
    is_batch = bool(value) and all(isinstance(row, list | tuple) for row in value)
    return [_ids(row) for row in (value if is_batch else [value])]


def _words(text: str) -> list[str]:
    inner = text.strip("[]() \t\r\n,")
    words = re.split(r"\s*[,;]\s*|\s+", inner) if inner else []
    if "..." in words:
        raise CaseError("These token ids were shortened with ... when printed. Print them with .tolist().")
    for word in words:
        if not re.fullmatch(r"[0-9]{1,10}", word):
            raise CaseError(
                f"Token ids are whole numbers from 0, such as 1,2,3, and {shown(word)} is not one."
            )
    return words


def _ids(row: Any) -> tuple[int, ...]:
    if not 0 < len(row) <= MAX_PROMPT_TOKENS:
        raise CaseError(f"A prompt needs from 1 to {MAX_PROMPT_TOKENS:,} token ids, such as 1,2,3.")
    return tuple(as_int("A token id", item, 0, MAX_TOKEN_ID) for item in row)
