"""What the engine can ask of each rank. It calls these methods by name, so no code is pickled."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from bisect_hooks.core.arithmetic import Declared
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Drafts, Note, Operation, Origin, Request, Rows, Tokens, Watch
from bisect_hooks.engines.batched.arithmetic import arithmetic_with_triton
from bisect_hooks.engines.batched.follower import Follower
from bisect_hooks.engines.batched.probe import Probe, Probed
from bisect_hooks.engines.batched.quantized import is_quantized, storage_of
from bisect_hooks.engines.batched.runner import Runner
from bisect_hooks.engines.batched.structure import Structure
from bisect_hooks.engines.batched.weights import Piece, read_pieces, read_updates, updated_paths
from bisect_hooks.engines.torch.arrays import format_of
from bisect_hooks.engines.torch.quantized.storage import PROBED


@dataclass(frozen=True)
class Opened:
    origins: dict[str, Origin]
    operations: tuple[Operation, ...]
    cache_formats: tuple[str, ...]  # of those that are narrower than the model's own
    layers_with_state: tuple[int, ...]  # those in which it can be read
    notes: tuple[Note, ...]
    files: tuple[str, ...]  # of the library's code that this rank has loaded
    arithmetic: Declared


class Rank:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._stack = runner, ExitStack()
        self._probed = Probed({}, {})
        self._follower: Follower | None = None

    def open(self, spec: Spec, names: Mapping[str, str], quantization: Mapping[str, Any]) -> Opened:
        runner, self._quantization = self._runner, quantization
        structure = self._structure = Structure(runner, spec, names)
        if runner.speculates and any(hasattr(each, "get_state_shape") for each in structure.modules.values()):
            raise Refusal("Speculation cannot be followed in a model with a recurrent state. Switch it off.")
        formats = (runner.storage(module).format for module in structure.attention.values())
        modules = [module for name, module in list(sys.modules.items()) if runner.package in name]
        return Opened(
            structure.origins(),
            tuple(structure.operations()),
            tuple(filter(None, formats)),
            tuple(structure.mixers),
            tuple(self._notes()),
            tuple(filter(None, (vars(module).get("__file__") for module in modules))),
            arithmetic_with_triton(
                next(runner.model.parameters()).device,
                format_of(runner.dtype),
                bool(structure.mixers) or any(place.role == "experts" for place in structure.places),
            ),
        )

    def begin(self, request: Request, names: Sequence[str], watch: Watch, probing: bool) -> None:
        follower = Follower(self._runner, self._structure, dict(self._probed.layouts), request, watch)
        self._follower = follower
        self._runner.follow(self._stack, names, follower)
        if not watch.blind:  # a blind run gets nothing inside the model: it is the deployed one
            self._runner.uncompile(self._stack)
            follower.hook(self._stack)
        if probing:
            Probe(self._runner, self._structure, self._probed).install(self._stack)

    def drain(self) -> list[Rows]:
        return self._follower.drain() if self._follower else []

    def end(self) -> list[Tokens]:
        self._stack.close()
        return self._follower.chosen if self._follower else []

    def probed(self) -> Probed:
        return self._probed

    def weights(self, layer: int | None) -> list[Piece]:
        return read_pieces(self._structure, layer, self._quantization)

    def updates(self, layer: int | None) -> list[Piece]:
        return read_updates(self._structure, layer)

    def updated_paths(self) -> list[str]:
        return updated_paths(self._structure)

    def drafts(self) -> Drafts | None:
        return self._follower.drafts if self._follower and self._runner.speculates else None

    def _notes(self) -> Iterator[Note]:
        structure = self._structure
        places = [place for place in structure.places if place.role != "experts"]
        modules: list[Any] = [structure.modules[place.path] for place in places]
        read = [storage_of(module, self._quantization) for module in modules if is_quantized(module)]
        if not all(read):
            yield Note("weights", "Weights in this quantised format were not read.")
        if any(read):
            yield PROBED
        if len(places) < len(structure.places):
            yield Note("weights", "The experts' weights were not read.")
