"""Lets the reference compute with the weights that an adapter gave a side."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bisect_hooks.core.formats import widen
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.layout import Layout, Member
from bisect_hooks.engines.torch.weights import find_weights


class AdaptedWeights:
    def __init__(self, folder: str | None, model: Any, layout: Layout, stored: StoredWeights) -> None:
        """`folder` is as in `Replaying.adapted`."""
        self._stored, self._find = stored, partial(find_weights, model, layout)
        self._parameters: dict[
            int | None, dict[str, tuple[str, Any]]
        ] = {}  # by layer and name, with its path
        self._folder = Path(folder or "")
        for layer in (None, *range(len(layout.layers))) if folder else ():
            if self._file(layer).is_file():
                given = TensorFile(self._file(layer)).shapes
                self._parameters[layer] = {
                    name: (path, parameters[0])
                    for name, view, path, parameters in self._find(layer)
                    if given.get(name) == view.shape and len(parameters) == 1
                }

    @contextmanager
    def in_place(self, unit: Member) -> Iterator[None]:
        """A table that the embedding and the head share may be adapted for one of them alone."""
        found = self._parameters.get(unit.layer, {}).items()
        own = {name: parameter for name, (path, parameter) in found if path.startswith(f"{unit.path}.")}
        if not own:
            yield
            return
        file, stored = TensorFile(self._file(unit.layer)), self._stored.of(unit.module)
        with self._stored.holding({p: stored[p].to(torch.float32, copy=True) for p in set(own.values())}):
            for name, view, _, _ in self._find(unit.layer):
                if name in own:
                    view.detach().numpy()[...] = widen(file[name])
            yield

    def _file(self, layer: int | None) -> Path:
        return self._folder / f"{layer}.safetensors"
