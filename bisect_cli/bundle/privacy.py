"""Takes home folders and secrets out of what goes into a bundle."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from bisect_cli.case.secrets import scrub
from bisect_cli.case.types import Case
from bisect_cli.report.text import without_home

# A trace may have been recorded by another user, or on another system.
_ANY_HOME = re.compile(
    r"(?<![\w.~-])(?:(?:-[A-Z])?/(?:home|Users)/|[A-Za-z]:[\\/]+Users[\\/]+)[^\\/\s\"':;,]+"
)


def shareable(value: Any, case: Case) -> Any:
    """A copy of a text, or of JSON-like data."""
    secrets = {"a": case.a.settings, "b": case.b.settings}
    cleaned: dict[str, str] = {}

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            if item not in cleaned:
                cleaned[item] = _ANY_HOME.sub("~", without_home(scrub(item, secrets)))
            return cleaned[item]
        if isinstance(item, Mapping):
            return {clean(key): clean(inner) for key, inner in item.items()}
        return [clean(inner) for inner in item] if isinstance(item, list | tuple) else item

    return clean(value)
