"""Find where two configurations of a language model diverge."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.version import __version__

if TYPE_CHECKING:
    from bisect_cli.api import assert_agree, record, run, search
    from bisect_cli.report.model import Report

__all__ = ["CaseError", "NoVerdict", "Report", "__version__", "assert_agree", "record", "run", "search"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for numpy.
    if name in __all__:
        return getattr(importlib.import_module("bisect_cli.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
