"""Recognises a tensor that has been offered before, so that it is recorded once and its other names are aliases."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch

from bisect_hooks.engines.torch.arrays import version_of


@dataclass(slots=True)
class _Entry:
    tensor: weakref.ref
    version: int
    name: str


class SeenTensors:
    """It keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}  # by the tensor's id, which a later tensor may get too

    def add(self, tensor: torch.Tensor, name: str) -> None:
        self._entries[id(tensor)] = _Entry(weakref.ref(tensor), version_of(tensor), name)

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """None unless this very tensor was added, and has not been changed in place since."""
        entry = self._entries.get(id(tensor))
        if entry is None or entry.tensor() is not tensor or entry.version != version_of(tensor):
            return None
        return entry.name
