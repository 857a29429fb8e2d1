"""Lets the reference compute with the weights that an adapter gave a side."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from bisect_hooks.core.formats import widen
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.layout import Layout, Member
from bisect_hooks.engines.torch.weights import find_weights

_Part = tuple[str, Any, torch.Tensor]  # our name, the parameter, and the view of its stored values


class AdaptedWeights:
    def __init__(self, folder: str | None, model: Any, layout: Layout, stored: StoredWeights) -> None:
        """`folder` is as in `Replaying.adapted`."""
        self._stored = stored
        self._parts: dict[int | None, list[tuple[str, _Part]]] = {}  # by layer, each with its path
        self._folder = Path(folder or "")
        for layer in (None, *range(len(layout.layers))) if folder else ():
            if self._file(layer).is_file():
                given = TensorFile(self._file(layer)).shapes
                with stored.as_stored():
                    self._parts[layer] = [
                        (path, (name, parameters[0], view.detach()))
                        for name, view, path, parameters in find_weights(model, layout, layer)
                        if given.get(name) == view.shape and len(parameters) == 1
                    ]

    def in_place(self, unit: Member) -> AbstractContextManager[None]:
        """A table that the embedding and the head share may be adapted for one of them alone."""
        parts = [part for path, part in self._parts.get(unit.layer, ()) if path.startswith(f"{unit.path}.")]
        if not parts:
            return nullcontext()
        file, stored = TensorFile(self._file(unit.layer)), self._stored.of(unit.module)
        values = {p: stored[p].to(torch.float32, copy=True) for p in {parameter for _, parameter, _ in parts}}
        for name, parameter, view in parts:
            start = view.storage_offset() - stored[parameter].storage_offset()
            values[parameter].as_strided(view.shape, view.stride(), start).numpy()[...] = widen(file[name])
        return self._stored.holding(values)

    def _file(self, layer: int | None) -> Path:
        return self._folder / f"{layer}.safetensors"
