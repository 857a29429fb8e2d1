"""Everything that runs in a model's process. Names outside `__all__` are private.

`tap` and `record` are for a model's own code (docs/engines/python.md); the rest, for an engine
(docs/adding-an-engine.md).
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bisect_hooks.capture.script import record
    from bisect_hooks.capture.taps import tap
    from bisect_hooks.core.engine import Engine
    from bisect_hooks.core.errors import Refusal
    from bisect_hooks.core.types import Description, Site, Weight

__all__ = ["Description", "Engine", "Refusal", "Site", "Weight", "record", "tap"]

# Imported on first use: a worker loads this file before its settings may have numpy imported.
_HOMES = {
    "tap": "capture.taps",
    "record": "capture.script",
    "Engine": "core.engine",
    "Refusal": "core.errors",
    **dict.fromkeys(("Description", "Site", "Weight"), "core.types"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
