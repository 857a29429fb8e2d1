"""The files round a graph: its own config and tokenizer, or those that it borrows from a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bisect_hooks.core.audit import named
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.core.model_files import generation_to_obey, read_model_files
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Note, Tokens
from bisect_hooks.decoder.config import read_dequantized_spec
from bisect_hooks.text import load_tokenizer

_SUBFOLDERS = ("onnx", "openvino")  # in which the hub's repositories keep their graphs
_BORROWED = {"config.json": "config", "modules.json": "pooling", "preprocessor_config.json": "processor"}


def graph_file(model: Path, suffixes: tuple[str, ...]) -> Path:
    """`model`, or the one graph in that folder."""
    if not model.is_dir():
        return model
    places = [model, *(model / name for name in _SUBFOLDERS)]
    found = [
        path
        for suffix in suffixes
        for place in places
        for path in sorted(place.glob(f"*{suffix}"))
        if "tokenizer" not in path.name
    ]
    if len(found) == 1:
        return found[0]
    if not found:
        raise Refusal(f"{model} holds no {' or '.join(suffixes)} file. Export the model, and name that file.")
    names = named([str(path.relative_to(model)) for path in found])
    raise Refusal(f"{model} holds several graphs ({names}). Name one of them.")


class Folders:
    def __init__(self, graph: Path, settings: Settings) -> None:
        self._own = [graph.parent]
        if graph.parent.name in _SUBFOLDERS:
            self._own.append(graph.parents[1])
        self._lender = Path(settings["checkpoint"]) if "checkpoint" in settings else None
        if self._lender and not self._lender.is_dir():
            raise Refusal(f"{self._lender} is no checkpoint. Set checkpoint to a folder or a hub id.")
        self._described = self.holding("config.json")
        self.config: dict[str, Any] = read_json(self._described / "config.json") if self._described else {}
        places = [Path(settings["tokenizer"])] if "tokenizer" in settings else self._own
        self._own_tokenizer = next(filter(None, map(load_tokenizer, places)), None)
        self.tokenizer = self._own_tokenizer or (load_tokenizer(self._lender) if self._lender else None)

    def holding(self, name: str) -> Path | None:
        """The folder that has this file: the graph's own, or else the checkpoint's."""
        for place in (*self._own, self._lender):
            if place and (place / name).is_file():
                return place
        return None

    @property
    def spec(self) -> Spec | None:
        if not self.config:
            return None
        try:
            return read_dequantized_spec(self.config)
        except Refusal:  # an encoder's, for one
            return None

    @property
    def generation(self) -> dict[str, Any]:
        return generation_to_obey(self._described) if self._described else {}

    @property
    def stop_ids(self) -> Tokens | None:
        files = read_model_files(self._described) if self._described else None
        return files.stop_ids if files else None

    def notes(self) -> Iterator[Note]:
        borrowed = [
            word for name, word in _BORROWED.items() if self._lender and self.holding(name) == self._lender
        ]
        if self.tokenizer and not self._own_tokenizer:
            borrowed.append("tokenizer")
        if borrowed:
            yield Note(
                "borrowed",
                f"The graph borrows these from the checkpoint, so they were not tested: {', '.join(borrowed)}.",
            )
