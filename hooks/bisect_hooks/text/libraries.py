"""Imports what a side's interpreter may lack."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from bisect_hooks.core.errors import Refusal


def need(module: str, requirement: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Refusal(
            f'Text prompts need a library that {sys.executable} lacks. Run `pip install "{requirement}"` '
            "there, or give --token-ids."
        ) from None
