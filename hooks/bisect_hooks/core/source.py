"""Where a function is written, as `Origin.source` has it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def source_of(function: Callable[..., Any]) -> str | None:
    """`file:line`, inside any decorators. None for a function that is not written in Python."""
    return place_of(inspect.unwrap(function))


def place_of(function: Callable[..., Any]) -> str | None:
    """The same for this very function, though it may wrap another, as a patch does."""
    code = getattr(function, "__code__", None)
    return None if code is None else f"{code.co_filename}:{code.co_firstlineno}"
