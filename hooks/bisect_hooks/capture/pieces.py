"""What taps catch during one step, before it is joined, named and given positions."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bisect_hooks.core.arithmetic import Declared
from bisect_hooks.core.tap import HOST


@dataclass(frozen=True)
class Point:
    """A place in the model's code."""

    name: str
    source: str | None = None
    format: str | None = None
    asked: bool = True  # by a call of `tap`. What a hook merely came across may be left out


@dataclass(frozen=True)
class Piece:
    point: Point
    layer: int | None
    values: np.ndarray
    positions: np.ndarray | None = None
    # For each of the last axes: which block this is, and of how many.
    blocks: tuple[tuple[int, int], ...] = ()


@dataclass
class Catch:
    """One step's pieces, in no promised order."""

    thread: int = field(default_factory=threading.get_ident)
    pieces: list[Piece] = field(default_factory=list)
    device: str = "cpu"
    arithmetic: Declared = field(default_factory=Declared)


current: Catch | None = None  # not per thread, since JAX calls back from threads of its own
# The order in which Python first ran each tap. Unlike the order of callbacks, it is the model's.
order: dict[str, int] = {}


def is_torch(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def note_torch_device(catch: Catch, x: Any) -> None:
    from bisect_hooks.engines.torch.arithmetic import arithmetic_on
    from bisect_hooks.engines.torch.arrays import format_of

    catch.device = x.device.type
    catch.arithmetic.update(arithmetic_on(x.device, format_of(x.dtype)))


def to_host(x: Any) -> np.ndarray:
    """A copy, since the model may go on to overwrite the array."""
    if is_torch(x):
        from bisect_hooks.engines.torch.arrays import TORCH

        return np.array(TORCH.take(x, None))
    return np.array(HOST.take(x, None))


def whole_numbers(x: Any) -> np.ndarray:
    return np.array(x.tolist() if is_torch(x) else x, np.int64)
