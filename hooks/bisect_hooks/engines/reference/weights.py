"""Keeps a model's weights as the checkpoint stores them, and gives a module another format only while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_SMALL = 1 << 16  # values in a weight that is simply kept in float32
_BLOCK = 1 << 22  # values of a table of embeddings that are widened at a time


class StoredWeights:
    """At rest, a large parameter is one float32 NaN of the right shape: code that asks for its format gets float32."""

    def __init__(self, model: nn.Module, stored: Mapping[str, torch.Tensor]) -> None:
        """`stored` has each of the model's parameters, by name."""
        self._stored: dict[nn.Parameter, torch.Tensor] = {}
        self.names: dict[nn.Parameter, str] = {}
        for name, parameter in model.named_parameters():
            values = self._stored[parameter] = stored[name]
            self.names[parameter] = name
            if values.dtype not in (torch.bfloat16, torch.float16):
                parameter.data = values
            elif values.numel() <= _SMALL:
                parameter.data = values.float()
            else:
                parameter.data = torch.full((), torch.nan).expand(values.shape)
        self.formats = {str(values.dtype).removeprefix("torch.") for values in self._stored.values()}

    def of(self, module: nn.Module) -> dict[nn.Parameter, torch.Tensor]:
        return {p: self._stored[p] for p in module.parameters() if p in self._stored}

    @contextmanager
    def holding(self, values: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
        """As if the checkpoint had these float32 values."""
        before = {parameter: self._stored[parameter] for parameter in values}
        self._stored.update(values)
        try:
            with self._replaced([p for p in values if not self._is_resting(p)], values.__getitem__):
                yield
        finally:
            self._stored.update(before)

    @contextmanager
    def widened(self, module: nn.Module) -> Iterator[None]:
        # A vocabulary's table is larger than a layer, and is only looked up or multiplied by.
        is_table = isinstance(module, nn.Embedding | nn.Linear) and self._is_resting(module.weight)
        parameters = [
            p for p in module.parameters() if self._is_resting(p) and not (is_table and p is module.weight)
        ]
        table = _Table(module.weight, self._stored[module.weight]) if is_table else nullcontext()
        with self._replaced(parameters, lambda p: self._stored[p].float()), table:
            yield

    def narrowed(self, module: nn.Module, dtype_of: Callable[[str], torch.dtype]) -> Any:
        parameters = [p for p in module.parameters() if p.is_floating_point() and p in self._stored]
        return self._replaced(parameters, lambda p: self._stored[p].to(dtype_of(self.names[p])))

    def rounded(self, parameters: list[nn.Parameter], dtype_of: Callable[[str], torch.dtype]) -> Any:
        """In float32, after rounding to another format."""
        floats = [p for p in parameters if p.is_floating_point() and p in self._stored]
        return self._replaced(floats, lambda p: self._stored[p].to(dtype_of(self.names[p])).float())

    def as_stored(self) -> Any:
        return self._replaced(list(self._stored), self._stored.__getitem__)

    def _is_resting(self, parameter: nn.Parameter) -> bool:
        return parameter in self._stored and parameter.numel() > _SMALL and not any(parameter.stride())

    @contextmanager
    def _replaced(
        self, parameters: list[nn.Parameter], make: Callable[[nn.Parameter], torch.Tensor]
    ) -> Iterator[None]:
        before = [parameter.data for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.data = make(parameter)
            yield
        finally:
            for parameter, data in zip(parameters, before):
                parameter.data = data


class _Table(TorchFunctionMode):
    """Looks rows up in a stored table, or multiplies by it, in float32."""

    def __init__(self, parameter: nn.Parameter, stored: torch.Tensor) -> None:
        super().__init__()
        self._parameter, self._stored = parameter, stored

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) > 1 and args[1] is self._parameter and self._parameter.dtype is torch.float32:
            if function is nn.functional.embedding:
                return self._stored[args[0]].float()
            if function is nn.functional.linear:
                blocks = self._stored.split(max(_BLOCK // self._stored.shape[1], 1))
                product = torch.cat([function(args[0], block.float()) for block in blocks], dim=-1)
                return product if len(args) < 3 or args[2] is None else product + args[2]
        return function(*args, **(kwargs or {}))
