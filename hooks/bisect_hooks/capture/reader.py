"""Gives a step's catch our names, offers it to a recorder, and learns from it how to describe the model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.capture import pieces
from bisect_hooks.capture.modules import INPUT
from bisect_hooks.capture.pieces import Catch, Piece
from bisect_hooks.capture.rows import Misfit, Part, rows_of
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.core.formats import STORED, coarsest, is_format
from bisect_hooks.core.names import CACHES, IN_LAYER, label, rename, unlabel
from bisect_hooks.core.sense import MAX_LAYERS
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Origin, Site
from bisect_hooks.decoder.config import override, read_spec

Named = tuple[int | None, str]
Tensors = dict[Named, tuple[str, list[Part]]]  # the format, and the rows
_NUMBERED = re.compile(r"(\D*[._-])(\d{1,3})((?:[._-].*)?)")
_APART = (*CACHES, "logits")  # often kept in another format than the rest
_LISTED = 6


def spec_of(model: str | Path | None, changes: Mapping[str, Any]) -> Spec | None:
    if model is None or not (config := Path(model) / "config.json").is_file():
        return None
    return read_spec(override(read_json(config), changes))


class Reader:
    def __init__(
        self,
        description: Description,
        names: Mapping[str, str],
        dtype: str | None,
        weights: Collection[str] = (),
    ) -> None:
        """`weights` are the paths of those by which the modules will be matched."""
        if dtype is not None and not is_format(dtype):
            raise Refusal(f"{dtype} is no number format. Use float32, bfloat16 or float16.")
        self.names, self._dtype = dict(names), dtype
        self._description = replace(description, dtype=dtype or "float32")
        self._origins: dict[str, Origin] = {}
        self._skipped: dict[str, str] = {}
        self._matched, self._stack = bool(weights), _stack_of_layers(weights)
        # Of each hooked module and input that has none of our names: its own.
        self.unnamed: dict[str, str] = {}

    def describe(self) -> Description:
        notes = tuple(
            Note("tensors", f"{name} was left out: it {why}.") for name, why in self._skipped.items()
        )
        return replace(self._description, origins=dict(self._origins), notes=self._description.notes + notes)

    def read(self, catch: Catch, lengths: Sequence[int], positions: np.ndarray | None = None) -> Tensors:
        """In the model's order. It refuses before any of the step is recorded."""
        stack = self._stack or _stack_of_layers({piece.point.name for piece in catch.pieces})
        ends = self._ends(catch)
        groups: dict[Named, list[Piece]] = {}
        for piece in sorted(catch.pieces, key=lambda p: (pieces.order.get(p.point.name, 0), p.layer or 0)):
            groups.setdefault(ends.get(piece.point.name) or self._name(piece, stack), []).append(piece)
        stored = {named: STORED[found[0].values.dtype] for named, found in groups.items()}
        usual = Counter(format for named, format in stored.items() if named[1] not in _APART)
        dtype = self._dtype or max(usual, key=usual.__getitem__, default=self._description.dtype)
        tensors: Tensors = {}
        for named, found in groups.items():
            found = [piece for piece in found if piece.point.asked] or found  # a tap wins over a hook
            point = found[0].point
            try:
                parts = rows_of(found, lengths, positions, named[1] in CACHES)
            except Misfit as misfit:
                if point.asked or rename(self.names, point.name):
                    raise Refusal(f"{point.name} {misfit}.") from None
                if len(self._skipped) < _LISTED and not point.name.endswith(INPUT):
                    self._skipped.setdefault(named[1], str(misfit))
                continue

            if point.format is not None and not is_format(point.format):
                raise Refusal(f"{point.name} has the format {point.format}. Use one like float16 or int8/64.")
            tensors[named] = point.format or coarsest((stored[named], dtype)), parts
            self._origins.setdefault(label(*named), Origin(point.name, point.source))
            if not (point.asked or point.name in ends or rename(self.names, point.name)):
                self.unnamed[point.name] = named[1]
        if usual:
            self._description = replace(self._description, dtype=dtype)
        if catch.device != "cpu":
            self._description = replace(self._description, device=catch.device, **catch.arithmetic)
        return tensors

    def place(self, path: str) -> tuple[int | None, str]:
        """The layer of a module or a weight, and its path within it."""
        match = _NUMBERED.fullmatch(path)
        return (int(match[2]), match[3][1:]) if match and match[1] == self._stack else (None, path)

    def _ends(self, catch: Catch) -> dict[str, Named]:
        """`out` and `embed`, if the numbered modules are the layers and the user has not named them."""
        spec, points = self._description.spec, {piece.point for piece in catch.pieces}
        places = {point.name: self.place(point.name) for point in points if not point.asked}
        roots = {layer: name for name, (layer, path_within) in places.items() if not path_within}
        if not self._matched or spec is None or set(roots) != set(range(len(spec.layers))):
            return {}
        ends: dict[str, Named] = {name: (layer, "out") for layer, name in roots.items()}
        ends[roots[0] + INPUT] = None, "embed"
        given = {unlabel(name)[1] for name in (*self.names.values(), *(p.name for p in points if p.asked))}
        return {own: end for own, end in ends.items() if end[1] not in given and not rename(self.names, own)}

    def _name(self, piece: Piece, stack: str | None) -> Named:
        own = piece.point.name
        if renamed := rename(self.names, own):
            layer, tensor = renamed
        elif piece.point.asked and unlabel(own)[0] is not None:
            layer, tensor = unlabel(own)
        elif piece.layer is None and (match := _NUMBERED.fullmatch(own)) and match[1] == stack:
            layer, tensor = int(match[2]), f"{stack}N{match[3]}"
        else:
            layer, tensor = None, own
        layer = layer if piece.layer is None else piece.layer
        if layer is None and tensor in IN_LAYER and (piece.point.asked or renamed):
            raise Refusal(
                f"{own} belongs to a layer. Give tap layer=, or write {{layer}} in its key in names."
            )
        if not 0 <= (layer or 0) < MAX_LAYERS:
            raise Refusal(f"{own} is given layer {layer}. Layers count from 0 to {MAX_LAYERS - 1}.")
        return layer, tensor


def offer(tensors: Tensors, tap: Tap, request: int, step: int, first_sequence: int = 0) -> None:
    for (layer, tensor), (format, parts) in tensors.items():
        for sequence, positions, values in parts:
            tap(Site(request, first_sequence + sequence, step, layer, tensor), positions, values, format)


def newest_logits(tensors: Tensors, sequence: int, length: int) -> np.ndarray | None:
    for owner, positions, values in tensors.get((None, "logits"), ("", []))[1]:
        if owner == sequence and length - 1 in positions:
            return values[positions == length - 1][0]
    return None


def _stack_of_layers(names: Iterable[str]) -> str | None:
    """Of `blocks.0.attn`, `blocks.1.attn` and `Dense_0`, the numbered prefix that most names have: `blocks.`."""
    prefixes = Counter(match[1] for name in sorted(names) if (match := _NUMBERED.fullmatch(name)))
    return max(prefixes, key=prefixes.__getitem__, default=None)
