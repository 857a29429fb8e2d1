"""One file for each suite, found by its name.

A suite exports `trials(context) -> Iterable[Trial]`. It may export `table(results) -> str`, Markdown that takes
the place of the scores by kind.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
