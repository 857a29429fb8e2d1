"""Sets of positions or layers, as runs of neighbours."""

from __future__ import annotations

from collections.abc import Iterable


def runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """First and last of each run."""
    found: list[tuple[int, int]] = []
    for n in sorted(set(map(int, numbers))):
        if found and found[-1][1] == n - 1:
            found[-1] = (found[-1][0], n)
        else:
            found.append((n, n))
    return found


def as_rows_option(numbers: Iterable[int]) -> str:
    """`0-3,7`"""
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs(numbers))
