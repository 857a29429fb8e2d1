"""Where a function is written, as `Origin.source` has it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def source_of(function: Callable[..., Any]) -> str | None:
    """`file:line`, inside any decorators. None for a function that is not written in Python."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return None if code is None else f"{code.co_filename}:{code.co_firstlineno}"
