"""Which pieces a trace has, and where. It reads none of their arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bisect_hooks.core.packs import Pack
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.core.types import Site

_BLOCK = 64  # steps. A pack is listed under each block that it reaches into
Place = tuple[int, int, "int | None"]  # request, sequence and layer


@dataclass(eq=False, slots=True)
class Piece:
    file: TensorFile
    number: int
    rank: int
    site: Site  # as the file has it
    steps: range  # from the site's on
    is_pack: bool
    order: int  # among all the pieces of the trace
    pack: Pack | None = None  # once it has been read


class Index:
    """Of the pieces that hold values, or of those that hold sketches."""

    def __init__(self) -> None:
        self.places: dict[Place, dict[str, list[Piece]]] = {}  # then by tensor
        self._single: dict[Site, list[Piece]] = {}
        self._packs: dict[Site, list[Piece]] = {}  # with the block in place of the step

    def add(self, site: Site, piece: Piece) -> None:
        tensors = self.places.setdefault((site.request, site.sequence, site.layer), {})
        tensors.setdefault(site.tensor, []).append(piece)
        if not piece.is_pack:
            self._single.setdefault(site, []).append(piece)
            return
        for block in range(piece.steps[0] // _BLOCK, piece.steps[-1] // _BLOCK + 1):
            self._packs.setdefault(site._replace(step=block), []).append(piece)

    def at(self, site: Site) -> list[Piece]:
        found = self._single.get(site, [])
        if not self._packs:
            return found
        request, sequence, step, layer, tensor = site
        near = self._packs.get(Site(request, sequence, step // _BLOCK, layer, tensor), ())
        found = found + [piece for piece in near if step in piece.steps]
        return sorted(found, key=lambda piece: piece.order) if len(found) > 1 else found

    def of(self, request: int, sequence: int, layer: int | None, tensor: str) -> list[Piece]:
        return self.places.get((request, sequence, layer), {}).get(tensor, [])

    def __iter__(self) -> Iterator[tuple[Site, Piece]]:
        """Each piece in the order of writing, with the site of its first step."""
        found = [
            (piece.site._replace(tensor=tensor), piece)
            for tensors in self.places.values()
            for tensor, pieces in tensors.items()
            for piece in pieces
        ]
        return iter(sorted(found, key=lambda entry: entry[1].order))
