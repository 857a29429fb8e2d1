"""The JSON half of a trace, and the names of the arrays in its parts. `docs/trace-format.md` describes both."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from bisect_hooks.core.names import unlabel
from bisect_hooks.core.types import Description, Fingerprint, Output, Request, Site, Watch

FORMAT = "bisect-cli trace"
VERSION = 1
VERSION_WITH_PACKS = 2  # a reader of version 1 would take a pack for one step's rows
UNWATCHED_FOLDER = "unwatched"  # in the trace of a side that watching changes: its run on the same tokens


@dataclass(frozen=True)
class Manifest:
    description: Description
    requests: tuple[Request, ...]
    outputs: tuple[tuple[Output, ...], ...]  # [request][sequence]
    parts: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # shown and compared, never obeyed
    watch: Watch = Watch()
    weights: dict[str, Fingerprint] = field(default_factory=dict)  # by `names.label`
    rank: int = 0
    ranks: int = 1
    format: str = FORMAT
    version: int = VERSION
    launch: str = ""  # with several ranks: a name that they agreed on, which is in each of their parts too

    def places(self) -> list[tuple[Request, int]]:
        """Each request and sequence, in the user's order where the trace tells it."""
        places = [(request, n) for request in self.requests for n in range(len(request.sequences))]
        if all(len(request.numbers) == len(request.sequences) for request in self.requests):
            places.sort(key=lambda place: place[0].numbers[place[1]])
        return places

    def weights_by_layer(self) -> dict[int | None, dict[str, Fingerprint]]:
        found: dict[int | None, dict[str, Fingerprint]] = {}
        for text, fingerprint in self.weights.items():
            layer, name = unlabel(text)
            found.setdefault(layer, {})[name] = fingerprint
        return found


def manifest_name(rank: int) -> str:
    return "manifest.json" if rank == 0 else f"manifest-{rank}.json"


def array_key(site: Site, piece: int, role: str) -> str:
    """`request/sequence/step/layer/piece/role/tensor`. The tensor is last, since its name may hold anything."""
    layer = "-" if site.layer is None else site.layer
    return f"{site.request}/{site.sequence}/{site.step}/{layer}/{piece}/{role}/{site.tensor}"


def parse_key(key: str) -> tuple[Site, int, str]:
    request, sequence, step, layer, piece, role, tensor = key.split("/", 6)
    site = Site(int(request), int(sequence), int(step), None if layer == "-" else int(layer), tensor)
    return site, int(piece), role
