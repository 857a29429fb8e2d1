"""Tensors that only one side has, side by side, and a `names` table that would pair them."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.recorded import Pair, Recorded
from bisect_cli.judge.results import Names
from bisect_cli.judge.rows import pair
from bisect_hooks.core.distance import median
from bisect_hooks.core.names import CACHES, IN_LAYER, label

ALIKE = 0.5  # unrelated rows are 1.4 apart
# No module puts these out, so no entry of `names` can lead to them.
_DERIVED = (*CACHES, "attn", "act", "q_rope", "k_rope")


def suggest(sides: Pair) -> tuple[list[Names], dict[str, dict[str, str]]]:
    """The rows to show, and by side the table. Both are empty unless some tensor goes by an engine's own name."""
    rows: list[Names] = []
    tables: dict[str, dict[str, str]] = {}
    if any(side.description.operations for side in (sides.a, sides.b)):
        return rows, tables  # `match` has paired all that has a partner
    seen: set[str] = set()
    for layer in sides.b.trace.layers():
        a, b = sides.a.tensors(layer), sides.b.tensors(layer)
        lone_a, lone_b = ([n for n in own if n not in (*other, *_DERIVED)] for own, other in ((a, b), (b, a)))
        if {*lone_a, *lone_b} <= {*IN_LAYER, *seen}:
            continue
        for first, second in _partners(sides, layer, lone_a, lone_b):
            if Names(a=first, b=second) not in rows:
                rows.append(Names(a=first, b=second))
            if first and second and second not in IN_LAYER:
                tables.setdefault("b", {})[_pattern(sides.b, layer, second)] = first
            elif first and second and first not in IN_LAYER:
                tables.setdefault("a", {})[_pattern(sides.a, layer, first)] = second
        seen.update(lone_a, lone_b)
    return rows, tables


def _partners(sides: Pair, layer: int, a: list[str], b: list[str]) -> Iterator[tuple[str | None, str | None]]:
    """The most alike first. After a fault nothing is alike, and those of one width go in order of execution."""
    tables_a, tables_b = (
        {n: side.table(layer, n) for n in names} for side, names in ((sides.a, a), (sides.b, b))
    )
    errors = {
        (first, second): min(median(np.nan_to_num(compared.errors, nan=ALIKE, posinf=ALIKE)), ALIKE)
        for first, one in tables_a.items()
        for second, two in tables_b.items()
        if one and two and (compared := pair(layer, first, one, two))
    }
    found: dict[str, str] = {}
    for first, second in sorted(errors, key=errors.__getitem__):
        if second not in found and first not in found.values():
            found[second] = first
    yield from ((found.get(second), second) for second in b)
    yield from ((first, None) for first in a if first not in found.values())


def _pattern(side: Recorded, layer: int, tensor: str) -> str:
    origin = side.description.origins.get(label(layer, tensor))
    return re.sub(
        rf"(?<!\d){layer}(?!\d)", "{layer}", origin.name if origin else label(layer, tensor), count=1
    )
