"""Finds the state that a layer carries from one pass to the next, in a cache of any class."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# Words in the name of the attribute that holds it.
_WORDS = {"conv_state": ("conv",), "recurrent_state": ("recurrent", "ssm", "linear", "rnn")}


@dataclass(frozen=True)
class Slot:
    """The place of one array [sequence, ...]: `holder[key]`."""

    holder: Any
    key: Any

    @property
    def array(self) -> Any:
        return self.holder[self.key]


def is_cache(value: Any) -> bool:
    return any(kind.__name__.endswith("Cache") for kind in type(value).__mro__) and hasattr(value, "__dict__")


def carried_state(cache: Any, layer: int) -> dict[str, list[Slot]]:
    """By our name, each array that belongs to it. A layer may have several convolutions."""
    found: dict[str, list[Slot]] = {}
    for attribute, slot in layer_slots(cache, layer):
        name = next((name for name, words in _WORDS.items() if any(w in attribute for w in words)), None)
        if name and "history" not in attribute:
            found.setdefault(name, []).append(slot)
    return dict(sorted(found.items()))


def layer_slots(cache: Any, layer: int) -> Iterator[tuple[str, Slot]]:
    """Every array of floats that the cache keeps for a layer, with the name of the attribute that it is under."""
    if not is_cache(cache):
        return
    entries = getattr(cache, "layers", None) or ()
    if layer < len(entries):
        attributes = vars(entries[layer])
        for attribute in attributes:
            yield from ((attribute, slot) for slot in _arrays(Slot(attributes, attribute)))
    # Older caches, and some models' own, have one table for each kind of state, by layer.
    for attribute, table in vars(cache).items():
        if attribute != "layers" and _has_entry(table, layer):
            yield from ((attribute, slot) for slot in _arrays(Slot(table, layer)))


def _has_entry(table: Any, layer: int) -> bool:
    if isinstance(table, dict):
        return layer in table
    return (isinstance(table, list) or getattr(table, "ndim", 0) > 2) and layer < len(table)


def _arrays(slot: Slot) -> Iterator[Slot]:
    value = slot.array
    if isinstance(value, dict | list | tuple):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _arrays(Slot(value, key))
    elif getattr(value, "ndim", 0) >= 2 and "float" in str(value.dtype) and 0 not in value.shape:
        yield slot
