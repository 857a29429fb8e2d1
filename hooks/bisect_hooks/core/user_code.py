"""Loads the function that a `FILE.py:FUNC` setting names."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal

_PREFIX = "bisect_user_"  # of the name under which a user's file is imported


def load_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")  # the last colon: a Windows path has one of its own
    path = Path(file)
    spec = importlib.util.spec_from_file_location(_PREFIX + path.stem, path) if path.is_file() else None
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


def print_traceback(error: BaseException) -> None:
    """An error that came through the user's code is shown from there on, without our frames that led to it."""
    start = error.__traceback__
    while start and not str(start.tb_frame.f_globals.get("__name__")).startswith(_PREFIX):
        start = start.tb_next
    if start is None and not isinstance(error, SyntaxError):  # which shows its own line
        start = error.__traceback__
    traceback.print_exception(type(error), error, start)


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
    parts: Iterable[Any] = ()
    if isinstance(result, dict):
        parts = result.values()
    elif isinstance(result, tuple | list):
        parts = result
    if callable(result) or any(map(callable, parts)):
        raise Refusal(
            f"The patch returned a {type(result).__name__}, which this engine cannot run. "
            f"Change the model in place, or return one model that has `{needs}`."
        )
    return model
