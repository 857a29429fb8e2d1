"""Hooks on one rank's modules, which hand each tensor on as the pass's flat rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from bisect_hooks.core.names import IN_LAYER, OUTSIDE
from bisect_hooks.engines.batched.runner import Runner, wrap
from bisect_hooks.engines.batched.structure import Structure
from bisect_hooks.engines.torch.arrays import is_float
from bisect_hooks.modules.places import Place

Offer = Callable[[int | None, str, torch.Tensor], None]  # [row, channel], before they are overwritten
_UNHOOKED = ("rope", "experts", "embed", "embed.positions", "logits")
_BORROWS = "kv_sharing_target_layer_name"  # set on a layer that reads the cache of another


class Hooks:
    def __init__(self, runner: Runner, structure: Structure, offer: Offer) -> None:
        self._runner, self._structure, self._offer_rows = runner, structure, offer
        self._norm_adds = False  # whether a norm of the current layer has also added the residual
        self._rows = 0  # of the pass, with any padding
        self._batch_axis = False  # transformers' own layers take the rows as one sequence: [1, row, channel]

    def install(self, stack: ExitStack) -> None:
        structure = self._structure
        for place in structure.places:
            module = structure.called[place.path]
            # How a tensor that we do not know is spread over ranks cannot be told.
            known = set(place.tensors) <= {*IN_LAYER, *OUTSIDE} or structure.ranks == 1
            if place.role not in _UNHOOKED and known:
                before, after = partial(self._before, place), partial(self._after, place)
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after, with_kwargs=True))
        for layer, attention in structure.attention.items():
            # Some models call its forward directly, past any hook.
            wrap(stack, attention, "forward", partial(self._attend, layer))

    def _attend(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def offer(*operands: torch.Tensor) -> None:
            for names, operand in zip(self._structure.operand_names(layer), operands):
                for name in names:
                    self._offer_rows(layer, name, operand.flatten(1))

        with attention_operands(self._structure.attention[layer], args, kwargs, offer):
            return forward(*args, **kwargs)

    def _before(self, place: Place, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = next(filter(is_float, (*args, *kwargs.values())), None)
        if place.role == "out":
            self._norm_adds = False
        if given is None:
            return
        if (place.layer, place.role) == (0, "out"):
            self._batch_axis = given.ndim == 3 and len(given) == 1
            self._rows = given.shape[1] if self._batch_axis else given.shape[0]
            self._offer(None, "embed", given)
        elif name := self._structure.input_of(place):
            self._offer(place.layer, name, given)

    def _after(
        self, place: Place, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if place.role == "out":
            output = self._runner.whole_output((*args, *kwargs.values()), output)
        first, *rest = output if isinstance(output, tuple) else (output,)
        if not is_float(first) or self._runner.is_partial_sum(self._structure.modules[place.path]):
            return
        residual = rest[0] if rest and is_float(rest[0]) and rest[0].shape == first.shape else None
        if place.role == "out" and residual is not None and self._norm_adds:
            first = first + residual  # the layer leaves its last sum to the next norm
        self._norm_adds |= residual is not None
        # Projections lay tokens out before heads, so heads come first only in a transposed view.
        if first.ndim == 4 and args and is_float(args[0]) and args[0].stride(1) < args[0].stride(2):
            first = first.transpose(1, 2)
        for name, part in self._structure.split(place, first, -1).items():
            self._offer(place.layer, name, part)

    def _offer(self, layer: int | None, name: str, tensor: torch.Tensor) -> None:
        """A tensor that has not the pass's rows is left out, and so joins the next one's span."""
        if self._batch_axis and tensor.ndim > 2 and len(tensor) == 1:
            tensor = tensor[0]
        a_row_for_each_head = tensor.ndim == 2 and self._rows and len(tensor) % self._rows == 0
        if len(tensor) and (len(tensor) == self._rows or a_row_for_each_head):
            self._offer_rows(layer, name, tensor.reshape(self._rows, -1))


@contextmanager
def attention_operands(
    attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any], take: Callable[..., None]
) -> Iterator[None]:
    """Round a call of `attention`: hands `take` the kernel's q, k and v, or q alone if it writes nothing."""
    if len(args) < 3 or not all(map(is_float, args[:3])) or getattr(attention, _BORROWS, None):
        if args and is_float(args[0]) and kwargs.get("positions") is None:
            take(args[0])
        yield
    elif kwargs.get("positions") is None:
        take(*args[:3])
        yield
    else:  # it is told the positions, and rotates q and k itself
        with attention.rotary_emb.register_forward_hook(lambda _, given, rotated: take(*rotated, args[2])):
            yield
