"""Taps the output of every module inside a torch, Flax NNX or Flax Linen module, and leaves no mark on it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bisect_hooks.capture.pieces import Catch, Point
from bisect_hooks.capture.taps import listening, send
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import rename
from bisect_hooks.core.source import source_of

Called = Callable[[str, Any, Sequence[Any], Any], None]  # path, module, arguments, result
INPUT = ".input"  # after a module's path: its first argument
_PATH = "bisect_hooks_path"


def library_of(module: Any) -> str | None:
    for library in _HOOKS:
        if library in sys.modules and isinstance(module, sys.modules[library].Module):
            return library
    return None


@contextlib.contextmanager
def watching(module: Any, names: Mapping[str, str], inputs: bool = False) -> Iterator[Catch]:
    """Listen to taps, and to all of `module` unless it is None. Without `inputs`, only to those that `names` has."""
    if module is None:
        with listening() as catch:
            yield catch
        return
    library = library_of(module)
    if library is None:
        raise Refusal(f"A {type(module).__name__} is no torch, NNX or Linen module. Use tap() inside it.")
    with (
        listening((type(module), inputs, *names)) as catch,
        _HOOKS[library](module, functools.partial(_called, names, inputs)),
    ):
        yield catch


def first_array(value: Any) -> Any:
    """Modules often return their main result first, with a cache or attention weights after it."""
    while isinstance(value, (Mapping, tuple, list)) and value:
        value = value.get("logits", next(iter(value.values()))) if isinstance(value, Mapping) else value[0]
    return value if "float" in str(getattr(value, "dtype", "")) else None


def _called(
    names: Mapping[str, str], inputs: bool, path: str, module: Any, arguments: Sequence[Any], result: Any
) -> None:
    if not path:
        return
    source = source_of(getattr(type(module), "forward", type(module).__call__))
    given = [(path + INPUT, arguments)] if inputs or rename(names, path + INPUT) else []
    for name, value in (*given, (path, result)):
        if (array := first_array(value)) is not None:
            send(Point(name, source, asked=False), array)


@contextlib.contextmanager
def _torch(root: Any, called: Called) -> Iterator[None]:
    """An input is read before the call, which may overwrite it."""

    def before(path: str, module: Any, arguments: Sequence[Any]) -> None:
        called(path, module, arguments, None)

    def after(path: str, module: Any, arguments: Sequence[Any], result: Any) -> None:
        called(path, module, (), result)

    with contextlib.ExitStack() as stack:
        for path, module in root.named_modules():
            stack.enter_context(module.register_forward_pre_hook(functools.partial(before, path)))
            stack.enter_context(module.register_forward_hook(functools.partial(after, path)))
        yield


def _linen(root: Any, called: Called) -> Any:
    def intercept(method: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        result = method(*arguments, **keywords)
        if context.method_name == "__call__" and context.module.scope is not None:
            called(".".join(context.module.path), context.module, arguments, result)
        return result

    return sys.modules["flax.linen"].intercept_methods(intercept)


@contextlib.contextmanager
def _nnx(root: Any, called: Called) -> Iterator[None]:
    """NNX has no hooks, and its transforms rebuild modules. So classes are wrapped, and instances carry a path."""

    def wrap(kind: type, original: Any) -> Any:
        @functools.wraps(original)
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            # A root without a path was merged from a graph that was split before the recording began.
            is_unmarked_root = kind is type(root) and _PATH not in vars(self)
            with _with_paths(self) if is_unmarked_root else contextlib.nullcontext():
                result = original(self, *arguments, **keywords)
            if type(self) is kind:
                called(vars(self).get(_PATH, ""), self, arguments, result)
            return result

        return call

    originals = {type(module): type(module).__call__ for _, module in _nnx_modules(root) if callable(module)}
    with _with_paths(root), contextlib.ExitStack() as stack:
        for kind, original in originals.items():
            if "__call__" in vars(kind):
                stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            else:
                stack.callback(delattr, kind, "__call__")
            kind.__call__ = wrap(kind, original)
        yield


@contextlib.contextmanager
def _with_paths(root: Any) -> Iterator[None]:
    modules = _nnx_modules(root)
    for path, module in modules:
        vars(module)[_PATH] = path
    try:
        yield
    finally:
        for _, module in modules:
            vars(module).pop(_PATH, None)


def _nnx_modules(root: Any) -> list[tuple[str, Any]]:
    nnx = sys.modules["flax.nnx"]
    nodes = nnx.iter_graph(root)
    return [(".".join(map(str, path)), node) for path, node in nodes if isinstance(node, nnx.Module)]


_HOOKS: dict[str, Callable[[Any, Called], Any]] = {"torch.nn": _torch, "flax.nnx": _nnx, "flax.linen": _linen}
