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


def patched(patch: Callable[[Any], Any], model: Any, module_type: type, needs: str) -> Any:
    """The model to run: the one that `patch` returns, else the one that it was given and may have changed.

    A whole model is a `module_type` with the attribute `needs`. A result that can be no model, such as a hook's
    handle, or a part of the model that was changed in place, leaves nothing undone.
    """
    result = patch(model)
    if isinstance(result, module_type) and any(result is part for part in model.modules()):
        return model
    if isinstance(result, module_type) and hasattr(result, needs):
        return result
    parts = (
        result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else ()
    )
    if callable(result) or any(map(callable, parts)):
        raise Refusal(
            f"The patch returned a {type(result).__name__}, which this engine cannot run. "
            f"Change the model in place, or return one model that has `{needs}`."
        )
    return model
