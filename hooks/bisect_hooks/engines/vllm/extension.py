"""What vLLM mixes into each rank's worker. The engine calls these methods by name, so no code is pickled."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Origin, Request, Rows, Tokens, Watch
from bisect_hooks.engines.vllm.follower import Follower
from bisect_hooks.engines.vllm.structure import Structure
from bisect_hooks.engines.vllm.weights import Piece, read_pieces


class Extension:
    model_runner: Any

    def bisect_open(self, spec: Spec, names: Mapping[str, str]) -> tuple[dict[str, Origin], list[str]]:
        """Where each tensor is made, and the files of the code that this rank has loaded."""
        self._bisect = Structure(self.model_runner.get_model(), spec, names)
        self._bisect_layouts: dict[int, str] = {}
        self._bisect_stack = ExitStack()
        files = (vars(module).get("__file__") for name, module in list(sys.modules.items()) if "vllm" in name)
        return self._bisect.origins(), [file for file in files if file]

    def bisect_begin(self, request: Request, watch: Watch, find_layouts: bool) -> None:
        follower = Follower(self.model_runner, self._bisect, dict(self._bisect_layouts), request, watch)
        follower.install(self._bisect_stack)
        self._bisect_follower = follower
        for layer, attention in self._bisect.attention.items() if find_layouts else ():
            self._bisect_stack.enter_context(
                attention.register_forward_hook(partial(self._bisect_probe, layer))
            )

    def bisect_drain(self) -> list[Rows]:
        offered, self._bisect_follower.offered = self._bisect_follower.offered, []
        return offered

    def bisect_end(self) -> list[Tokens]:
        self._bisect_stack.close()
        return self._bisect_follower.chosen

    def bisect_layouts(self) -> dict[int, str]:
        return self._bisect_layouts

    def bisect_weights(self, layer: int | None) -> list[Piece]:
        return read_pieces(self._bisect, layer)

    def _bisect_probe(self, layer: int, attention: Any, args: tuple[Any, ...], output: Any) -> None:
        """Attention has just written these keys and values."""
        [span] = self._bisect_follower.spans()
        pages = self._bisect_follower.pages(layer, span)
        if pages is None or span.positions[0] or len(args) < 3 or args[1] is None:
            return
        keys, values = (tensor[: len(span.positions)].flatten(1) for tensor in args[1:3])
        if layout := pages.find_layout(span.positions, (keys, values)):
            self._bisect_layouts[layer] = layout
