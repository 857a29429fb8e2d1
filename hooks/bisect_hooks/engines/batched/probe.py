"""Looks on while the engine runs a batch of its own making, to learn whether we read this runner rightly."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from bisect_hooks.engines.batched.hooks import attention_operands
from bisect_hooks.engines.batched.runner import Runner, wrap
from bisect_hooks.engines.batched.structure import Structure


@dataclass(frozen=True)
class Probed:
    layouts: dict[int, str]  # of the layers whose cache can be read
    tokens: dict[tuple[int, int], int]  # by sequence and position, as the model was given them


class Probe:
    def __init__(self, runner: Runner, structure: Structure, probed: Probed) -> None:
        """It fills `probed`."""
        self._runner, self._structure, self._probed = runner, structure, probed

    def install(self, stack: ExitStack) -> None:
        for layer, attention in self._structure.attention.items():
            wrap(stack, attention, "forward", partial(self._find_layout, layer))
        for path, module in self._structure.modules.items():
            if getattr(module, "num_embeddings", 0) >= self._structure.spec.vocab:
                stack.enter_context(self._structure.called[path].register_forward_pre_hook(self._note_tokens))

    def _note_tokens(self, table: Any, args: tuple[Any, ...]) -> None:
        ids = args[0].flatten().tolist() if args else []
        for span in self._runner.spans():
            for position, token in zip(span.positions.tolist(), ids[span.rows]):
                self._probed.tokens.setdefault((span.sequence, position), token)

    def _find_layout(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attention, given = self._structure.attention[layer], list[torch.Tensor]()

        def keep(*operands: torch.Tensor) -> None:
            given.extend(operand.flatten(1).clone() for operand in operands[1:])

        with attention_operands(attention, args, kwargs, keep):
            output = forward(*args, **kwargs)
        for span in self._runner.spans():
            if given and span.sequence == 0 and span.positions[0] == 0:
                pages = self._runner.pages(attention, span)
                written = given[0][span.rows], given[1][span.rows]
                if layout := pages and pages.find_layout(span.positions, written):
                    self._probed.layouts[layer] = layout
        return output
