"""A side's own names, as `match` has translated them into the referee's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.names import label, unlabel
from bisect_hooks.core.types import Site

T = TypeVar("T")


@dataclass(frozen=True)
class Renaming:
    """Both tables go from the side's label to a name within the same layer. An empty name leaves a tensor out."""

    tensors: dict[str, str] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    regrouped: tuple[str, ...] = ()  # the referee's weights that the side has split or fused

    def site(self, site: Site) -> Site:
        return site._replace(tensor=self.tensors.get(label(site.layer, site.tensor), site.tensor))

    def own_weight(self, layer: int | None, name: str) -> str:
        """What the side calls the referee's weight."""
        owners = (unlabel(text) for text, new in self.weights.items() if new == name)
        return next((own for place, own in owners if place == layer), name)

    def manifest(self, manifest: Manifest) -> Manifest:
        description = manifest.description
        aliases = {own: _label(self.tensors, other) for own, other in description.aliases.items()}
        description = replace(
            description,
            origins=_keys(self.tensors, description.origins),
            aliases=_keys(self.tensors, aliases),
        )
        return replace(manifest, description=description, weights=_keys(self.weights, manifest.weights))


def _label(table: Mapping[str, str], text: str) -> str:
    return label(unlabel(text)[0], table[text]) if text in table else text


def _keys(table: Mapping[str, str], by_label: Mapping[str, T]) -> dict[str, T]:
    return {_label(table, text): value for text, value in by_label.items() if table.get(text) != ""}
