"""Makes a traced MaxText function return its inner tensors too.

They come back as results, not through callbacks: their order is the program's, only the chosen rows leave the
device, and JAX's persistent cache can keep the compilation. MaxText is patched only while it is being traced.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax import nnx
from flax.core.tracers import current_trace

from bisect_hooks.engines.maxtext.layout import Path

Tensors = dict[str, Any]  # each [batch, row, channel]
Layers = list[Any]  # a layer's Tensors, or for a scan the Layers of its body, stacked over the iterations
_INPUTS = {"attn_out": "attn", "mlp_out": "act"}  # tensors that are known only as what enters a module


@dataclass
class _Scope:
    """A function that JAX is tracing. A value can leave it only as one of its results."""

    trace: Any = field(default_factory=current_trace)
    layers: Layers = field(default_factory=list)


class Capture:
    def __init__(self, modules: dict[str, Path], rows: Any = None, whole: Collection[str] = ()) -> None:
        """`rows` index the positions to keep of all tensors but those in `whole`. None keeps all."""
        self._modules, self._rows, self._whole = modules, rows, whole
        self._scopes = [_Scope()]
        self._layer: Tensors | None = None
        self._names: dict[int, str] = {}
        self._outside: Tensors = {}

    @property
    def results(self) -> tuple[Tensors, Layers]:
        return self._outside, self._scopes[0].layers

    @contextmanager
    def installed(self) -> Iterator[None]:
        from maxtext.layers import attentions, embeddings, linears, normalizations

        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (jax.lax, "scan", self._scan),
            (embeddings.Embed, "__call__", self._embedding),
            (normalizations.RMSNorm, "__call__", self._norm),
            (linears.DenseGeneral, "__call__", self._module),
            (attentions.Attention, "apply_rotary_embedding", self._rope),
            *((kind, "__call__", self._decoder_layer) for kind in layer_classes()),
        ]
        with ExitStack() as patches:
            for owner, name, hook in hooks:
                patches.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), hook)))
            # Rematerialisation matters only to gradients, and would hide each layer in a scope of its own.
            for name in ("checkpoint", "remat"):
                patches.enter_context(mock.patch.object(jax, name, _plainly, create=True))
            yield

    def _keep(self, tensors: Tensors | None, name: str, x: Any) -> None:
        # Linen traces a scanned layer once more, to find its constants, and throws that trace away.
        if tensors is not None and current_trace() == self._scopes[-1].trace:
            x = x if self._rows is None or name in self._whole else x[:, self._rows]
            tensors[name] = x.reshape(*x.shape[:2], -1)

    def _scan(self, scan: Callable[..., Any], f: Any, *arguments: Any, **options: Any) -> Any:
        if self._layer is not None or current_trace() != self._scopes[-1].trace:
            return scan(f, *arguments, **options)

        def body(carry: Any, x: Any) -> Any:
            self._scopes.append(scope := _Scope())
            carry, y = f(carry, x)
            self._scopes.pop()
            return carry, (y, scope.layers)

        carry, (ys, layers) = scan(body, *arguments, **options)
        if layers:
            self._scopes[-1].layers.append(layers)
        return carry, ys

    def _decoder_layer(self, call: Callable[..., Any], layer: Any, *arguments: Any, **options: Any) -> Any:
        if self._layer is not None:
            return call(layer, *arguments, **options)
        # A module does not know its own path, and is built anew for each trace.
        self._names = {id(_child(layer, path)): name for name, path in self._modules.items()}
        tensors: Tensors = {}
        self._layer = tensors
        result = call(layer, *arguments, **options)
        self._keep(tensors, "out", result[0] if isinstance(result, tuple) else result)
        self._layer, self._names = None, {}
        if tensors:
            self._scopes[-1].layers.append(tensors)
        return result

    def _module(self, call: Callable[..., Any], module: Any, *arguments: Any, **options: Any) -> Any:
        result = call(module, *arguments, **options)
        if name := self._names.get(id(module)):
            self._keep(self._layer, name, result)
            if name in _INPUTS and arguments:
                self._keep(self._layer, _INPUTS[name], arguments[0])
        return result

    def _norm(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = self._module(call, *arguments, **options)
        if self._layer is None:
            self._keep(self._outside, "final_norm", result)
        return result

    def _embedding(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = call(*arguments, **options)
        if "embed" not in self._outside:
            self._keep(self._outside, "embed", result)
        return result

    def _rope(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = call(*arguments, **options)
        self._keep(self._layer, "k_rope" if "q_rope" in (self._layer or ()) else "q_rope", result)
        return result


def in_sequence(layers: Layers) -> Iterator[dict[str, np.ndarray]]:
    """Each layer's tensors, from results that are on the host."""
    for entry in layers:
        if isinstance(entry, dict):
            yield entry
            continue
        leaves, structure = jax.tree.flatten(entry)
        for iteration in zip(*leaves):
            yield from in_sequence(jax.tree.unflatten(structure, iteration))


def layer_classes() -> set[type]:
    models = [module for name, module in list(sys.modules.items()) if name.startswith("maxtext.models.")]
    return {
        kind
        for module in models
        for name, kind in vars(module).items()
        if name.endswith("DecoderLayer") and inspect.isclass(kind) and issubclass(kind, nnx.Module)
    }


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    # MaxText chooses a layer's arguments by its signature.
    wrapper.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return wrapper


def _plainly(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return function


def _child(module: Any, path: Path) -> Any:
    for name in path:
        module = getattr(module, name, None)
    return module
