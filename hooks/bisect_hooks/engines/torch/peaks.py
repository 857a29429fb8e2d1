"""How large each operator's float16 results grow, including those that no module hands on."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bisect_hooks.core.formats import FLOAT16_MAX
from bisect_hooks.core.operators import PRODUCTS, SCORES, Peak, Peaks
from bisect_hooks.engines.torch.dispatch import OperatorWatcher, arguments_of, is_attention, repeated_to
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Layout, layer_of, text_modules

QUERIES_AT_ONCE = 256
_OTHERS = ("sum", "cumsum", "prod", "cumprod", "linalg_vector_norm", "var", "_to_copy")
_NO_LARGER = ("clone", "where", "masked_fill", "neg", "abs", "clamp", "maximum", "minimum")


class PeakWatcher(OperatorWatcher):
    def __init__(self, model: Any, layout: Layout) -> None:
        super().__init__()
        self._modules, self._layers = text_modules(model), layout.layer_paths
        self._running: list[str] = []  # paths, outermost first
        self._peaks: dict[tuple[str, str], float] = {}  # by path and operator
        self._first: tuple[str, str] | None = None

    def install(self, stack: ExitStack, generation: Generation) -> None:
        for path, module in self._modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path), prepend=True))
            stack.enter_context(module.register_forward_hook(self._leave))
        stack.enter_context(self)

    def write(self, folder: Path) -> None:
        peaks = []
        for (path, operator), value in self._peaks.items():
            layer = layer_of(path, self._layers)
            name = path if layer is None else path[len(self._layers[layer]) + 1 :]
            is_first = (path, operator) == self._first
            peaks.append(Peak(layer, path, name, operator, value, is_first))
        Peaks(tuple(peaks)).write(folder)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        result = operator(*args, **kwargs)
        if not self._running:
            return result
        if is_attention(name) and args[0].dtype is torch.float16:
            given = arguments_of(operator, args, kwargs)
            keys = repeated_to(given["key"], args[0]).transpose(-1, -2)
            for queries in args[0].split(QUERIES_AT_ONCE, -2):
                self._note(SCORES, _largest(queries.float() @ keys, signed=False))
        elif isinstance(result, torch.Tensor) and result.dtype is torch.float16 and result.numel():
            grows = torch.Tag.pointwise in operator.tags and name.rstrip("_") not in _NO_LARGER
            if grows or name in (*PRODUCTS, *_OTHERS):
                self._measure(operator, name, args, kwargs, result)
        return result

    def _measure(self, operator: Any, name: str, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        signed = name not in PRODUCTS  # elsewhere a large negative value may be a mask's, which harms nothing
        peak = float(result.max() if signed else result.abs().max())
        if not peak <= FLOAT16_MAX and not operator._schema.is_mutable:
            wide = [arg.float() if getattr(arg, "dtype", None) is torch.float16 else arg for arg in args]
            exact = operator(*wide, **{key: value for key, value in kwargs.items() if key != "dtype"})
            peak = _largest(exact, signed)
            if peak > FLOAT16_MAX and self._first is None:
                self._first = self._running[-1], name
        self._note(name, peak)

    def _note(self, name: str, peak: float) -> None:
        key = self._running[-1], name
        if self._peaks.get(key, 0.0) < peak < torch.inf:
            self._peaks[key] = peak

    def _enter(self, path: str, *_: Any) -> None:
        self._running.append(path)

    def _leave(self, *_: Any) -> None:
        self._running.pop()


def _largest(values: torch.Tensor, signed: bool) -> float:
    finite = values.nan_to_num(0, 0, 0)
    return float(finite.max() if signed else finite.abs().max())
