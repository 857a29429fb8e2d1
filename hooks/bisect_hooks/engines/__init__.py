"""One folder for each engine, found by its `settings.py`: nothing else lists them."""

from __future__ import annotations

import importlib
from pathlib import Path

from bisect_hooks.core.settings import EngineInfo


def engine_names() -> list[str]:
    return sorted(path.parent.name for path in Path(__file__).parent.glob("*/settings.py"))


def engine_info(name: str) -> EngineInfo:
    return importlib.import_module(f"{__name__}.{name}.settings").INFO
