"""What runs a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from bisect_hooks.core.types import Description
from bisect_hooks.engines.exported.graph import Graph

Arrays = dict[str, np.ndarray]


class Session(Protocol):
    def call(self, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]) -> Arrays:
        """Those of `outputs` that it has. They may name the graph's states."""

    def reset(self) -> None:
        """Forget the states."""


class Runtime(Protocol):
    path: Path
    graph: Graph
    size: int  # of its files, in bytes
    input_format: str | None  # what it rounds the input of a linear with quantised weights to
    cache_format: str | None  # what it keeps states in, where it gives them in a wider type

    def open(self, tensors: Sequence[str]) -> Session:
        """On a copy of the graph that has these as outputs too. With none, on the untouched file."""

    def describe(self) -> Description:
        """Its versions, settings and arithmetic."""
