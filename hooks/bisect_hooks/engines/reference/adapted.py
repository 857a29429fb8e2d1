"""Lets the reference compute with the weights that an adapter gave a side."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from bisect_hooks.core.formats import widen
from bisect_hooks.engines.reference.layer_files import layer_file
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.layout import Layout, Member
from bisect_hooks.engines.torch.weights import find_weights


class AdaptedWeights:
    def __init__(self, folder: str | None, model: Any, layout: Layout, stored: StoredWeights) -> None:
        """`folder` is as in `Replaying.adapted`."""
        self._stored, self._find = stored, partial(find_weights, model, layout)
        self._folder = folder
        # By layer and name: a parameter's path, and the parameter.
        self._parameters: dict[int | None, dict[str, tuple[str, Any]]] = {}
        for layer in (None, *range(len(layout.layers))):
            if (file := layer_file(folder, layer)) is not None:
                self._parameters[layer] = {
                    name: (path, parameters[0])
                    for name, view, path, parameters in self._find(layer)
                    if file.shapes.get(name) == view.shape and len(parameters) == 1
                }

    @contextmanager
    def in_place(self, unit: Member) -> Iterator[None]:
        """A table that the embedding and the head share may be adapted for one of them alone."""
        found = self._parameters.get(unit.layer, {}).items()
        own = {name: parameter for name, (path, parameter) in found if path.startswith(f"{unit.path}.")}
        file = layer_file(self._folder, unit.layer) if own else None
        if file is None:
            yield
            return
        stored = self._stored.of(unit.module)
        with self._stored.holding({p: stored[p].to(torch.float32, copy=True) for p in set(own.values())}):
            for name, view, _, _ in self._find(unit.layer):
                if name in own:
                    view.detach().numpy()[...] = widen(file[name])
            yield
