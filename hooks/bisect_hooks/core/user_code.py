"""Loads the function that a `FILE.py:FUNC` setting names."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal


def load_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")  # the last colon: a Windows path has one of its own
    path = Path(file)
    spec = (
        importlib.util.spec_from_file_location(f"bisect_user_{path.stem}", path) if path.is_file() else None
    )
    if spec is None or spec.loader is None:
        raise Refusal(f"{reference} names no Python file. Write it as FILE.py:FUNC.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    # Compiled from the text each time: cached bytecode can miss an edit made within the same second.
    exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise Refusal(f"{path} has no function {name}. It has: {', '.join(own) or 'none'}.")
    return function
