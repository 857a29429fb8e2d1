"""Delta debugging: from a set that has a property to a part of it that has it too, and has no item to spare."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def smallest_set(items: Sequence[T], holds: Callable[[list[T]], bool]) -> list[T]:
    """For when few are needed: about log2(n) + 1 questions for each. `holds(items)` is taken as true.

    The last item of the shortest prefix that holds is needed, and the others that are needed come before it.
    """
    needed: list[T] = []
    rest = list(items)
    while rest and not holds(needed):
        low, high = 0, len(rest)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if holds(rest[:middle] + needed) else (middle, high)
        rest, needed = rest[: high - 1], [rest[high - 1], *needed]
    # A combination that cannot run makes an idle item look needed.
    for item in list(needed) if len(needed) > 1 else ():
        if holds(without := [other for other in needed if other != item]):
            needed = without
    return needed


def prune(items: Sequence[T], holds: Callable[[list[T]], bool], most: int) -> tuple[list[T], bool]:
    """For when many may be needed: drops ever smaller runs of items, and stops after `most` questions.

    Also says whether it got as far as trying without each single item that is left.
    """
    kept, size, questions = list(items), len(items), 0
    while size:
        start = 0
        while start < len(kept):
            if questions >= most:
                return kept, False
            questions += 1
            if holds(without := kept[:start] + kept[start + size :]):
                kept = without
            else:
                start += size
        size = 0 if size == 1 else (min(size, len(kept)) + 1) // 2
    return kept, True
