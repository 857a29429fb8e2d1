"""Where each tensor is made: the module's path, and the `file:line` of its code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

from bisect_hooks.core.names import CACHES, label
from bisect_hooks.core.source import place_of
from bisect_hooks.core.types import Origin
from bisect_hooks.engines.torch.layout import Layout, text_modules
from bisect_hooks.engines.torch.towers.structure import caller_of

# Any other code in a model is a patch's.
_LIBRARIES = ("torch", "transformers", "accelerate", "kernels", "bisect_hooks")


def wrapped_functions(function: Any) -> Iterator[FunctionType]:
    """The plain functions behind a callable, from the outermost decorator inwards."""
    while function is not None:
        if isinstance(function, FunctionType):
            yield function
        inner = (getattr(function, name, None) for name in ("__func__", "func", "__wrapped__"))
        function = next((found for found in inner if found is not None), None)


def find_origins(model: Any, layout: Layout, rotate: dict[int, Any]) -> dict[str, Origin]:
    """`rotate` is the function that applies RoPE, for each layer that has one."""
    head = model.get_output_embeddings()
    head_path = next((path for path, module in model.named_modules() if module is head), "")
    origins = {"logits": Origin(head_path or "logits", _source([model.forward, *_code_of(head)]), head_path)}
    modules, table = text_modules(model), model.get_input_embeddings()
    for point in layout.points:
        parent = model.get_submodule(point.path.rpartition(".")[0])
        if point.tensors == ("embed",):
            # Where the table's own output is a point too, what is left is the code that follows it.
            owner = (
                layout.trunk
                if layout.members
                else next((p for p, m in modules.items() if m is table), layout.trunk)
            )
            origin = Origin(f"input of {point.path}", _source([modules[layout.trunk].forward]), owner)
        elif point.at == "input":
            origin = Origin(
                f"input of {point.path}", _source([parent.forward]), caller_of(point.path, modules)
            )
        else:
            # torch's own Linear says nothing of a model, so the caller stands in for it.
            origin = Origin(
                point.path, _source(_code_of(point.module)) or _source([parent.forward]), point.path
            )
        for name in point.tensors:
            key = label(point.layer, name)
            # A block's output goes by its projection, unless a patch has touched the block.
            if point.at == "weight" and (layout.members or _patched(_code_of(modules[origins[key].name]))):
                continue
            origins[key] = origin
    between_modules = [] if layout.members else [*CACHES]
    if layout.rotates:
        between_modules += ["q_rope", "k_rope"]
    for number, layer in enumerate(layout.layers):
        if layer.attention is not None:
            path, forward = layer.attention.path, layer.attention.module.forward
            for name in between_modules:
                code = [forward] if name in CACHES else [rotate.get(number), forward]
                origins.setdefault(label(number, name), Origin(f"{path} ({name})", _source(code), path))
    return origins


def source_of(module: Any) -> str | None:
    return _source(_code_of(module))


def _code_of(module: Any) -> list[Any]:
    return [] if module is None else [module.forward, type(module).forward, *module._forward_hooks.values()]


def _package(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _patched(callables: Iterable[Any]) -> list[FunctionType]:
    return [f for each in callables for f in wrapped_functions(each) if _package(f) not in _LIBRARIES]


def _source(callables: Sequence[Any]) -> str | None:
    """A patch's code if there is any among these, else the first of transformers' own."""
    innermost = [function for each in callables for function in list(wrapped_functions(each))[-1:]]
    found = _patched(callables) + [function for function in innermost if _package(function) == "transformers"]
    return place_of(found[0]) if found else None
