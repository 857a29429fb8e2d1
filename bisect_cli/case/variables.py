"""The sizes that a user may set in the environment."""

from __future__ import annotations

import math
import os

from bisect_cli.errors import CaseError


def gigabytes(variable: str) -> float | None:
    """None if the variable is unset or empty."""
    given = os.environ.get(variable)
    if not given:
        return None
    try:
        size = float(given)
    except ValueError:
        size = math.nan
    if math.isnan(size) or size < 0:
        raise CaseError(f"{variable} must be a number of gigabytes, such as 16.")
    return size
