"""Leaves a model's large weights in the checkpoint's files, and shows each in the format that is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from bisect_hooks.engines.reference.deferred import Deferred

SMALL = 1 << 16  # values in a weight that is simply kept in float32


class _OnDisk(nn.Parameter):
    """Its own data is one NaN of the right shape and format. Whatever uses it gets `deferred` in its place."""

    deferred: Deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and args[0].ndim > 2:
            # Of rows that lie apart, torch would make a batched product, which needs the weight whole.
            rows = function(args[0].reshape(-1, args[0].shape[-1]), *args[1:], **(kwargs or {}))
            return rows.view(*args[0].shape[:-1], rows.shape[-1])
        if function.__name__ not in ("__set__", "requires_grad_"):
            args, kwargs = tree_map_only(_OnDisk, lambda parameter: parameter.deferred, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class StoredWeights:
    """At rest, every parameter is in float32."""

    def __init__(self, model: nn.Module, stored: Mapping[str, torch.Tensor]) -> None:
        """`stored` has each of the model's parameters, by name, in the checkpoint's format."""
        self._stored: dict[nn.Parameter, torch.Tensor] = {}
        self.names: dict[nn.Parameter, str] = {}
        for name, parameter in model.named_parameters():
            values = stored[name]
            if values.numel() <= SMALL or not values.is_floating_point():
                values = _in_memory(values)
            elif not isinstance(values, Deferred):
                values = Deferred(values)
            self._stored[parameter], self.names[parameter] = values, name
            _show(parameter, values.float() if values.is_floating_point() else values)
        self.formats = {str(values.dtype).removeprefix("torch.") for values in self._stored.values()}

    def of(self, module: nn.Module) -> Mapping[nn.Parameter, torch.Tensor]:
        """Each is read when it is first looked up."""
        return _Read({p: self._stored[p] for p in module.parameters() if p in self._stored})

    @contextmanager
    def holding(self, values: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
        """As if the checkpoint had these float32 values."""
        before = {parameter: self._stored[parameter] for parameter in values}
        self._stored.update(values)
        try:
            with self._replaced(list(values), values.__getitem__):
                yield
        finally:
            self._stored.update(before)

    def narrowed(self, module: nn.Module, dtype_of: Callable[[str], torch.dtype]) -> Any:
        parameters = [p for p in module.parameters() if p.is_floating_point() and p in self._stored]
        return self._replaced(parameters, lambda p: self._stored[p].to(dtype_of(self.names[p])))

    def rounded(self, parameters: list[nn.Parameter], dtype_of: Callable[[str], torch.dtype]) -> Any:
        """In float32, after rounding to another format."""
        floats = [p for p in parameters if p.is_floating_point() and p in self._stored]
        return self._replaced(floats, lambda p: self._stored[p].to(dtype_of(self.names[p])).float())

    def as_stored(self, module: nn.Module | None = None) -> Any:
        """The module's parameters, or else all."""
        parameters = self._stored if module is None else [p for p in module.parameters() if p in self._stored]
        return self._replaced(list(parameters), self._stored.__getitem__)

    @contextmanager
    def _replaced(
        self, parameters: list[nn.Parameter], make: Callable[[nn.Parameter], torch.Tensor]
    ) -> Iterator[None]:
        before = [p.deferred if isinstance(p, _OnDisk) else p.data for p in parameters]
        try:
            for parameter in parameters:
                _show(parameter, make(parameter))
            yield
        finally:
            for parameter, values in zip(parameters, before):
                _show(parameter, values)


class _Read(Mapping[nn.Parameter, torch.Tensor]):
    def __init__(self, stored: dict[nn.Parameter, torch.Tensor]) -> None:
        self._values = stored

    def __getitem__(self, parameter: nn.Parameter) -> torch.Tensor:
        values = self._values[parameter] = _in_memory(self._values[parameter])
        return values

    def __iter__(self) -> Iterator[nn.Parameter]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _in_memory(values: torch.Tensor) -> torch.Tensor:
    with _disable_current_modes():
        return values.read() if isinstance(values, Deferred) else values


def _show(parameter: Any, values: torch.Tensor) -> None:
    """The parameter stays the same object, since modules share it and it is a key here."""
    parameter.__class__ = nn.Parameter
    if isinstance(values, Deferred):
        parameter.data = torch.full((), torch.nan, dtype=values.dtype).expand(values.shape)
        parameter.__class__, parameter.deferred = _OnDisk, values
    else:
        parameter.data = values
