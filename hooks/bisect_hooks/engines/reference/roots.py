"""Steps in where a model calls the outermost modules of its towers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from bisect_hooks.engines.torch.state import substituted
from bisect_hooks.engines.torch.towers.structure import Part, Towers

Around = Callable[..., Any]  # in place of a root's call: it gets the root, that call, and the arguments


def wrap_roots(stack: ExitStack, towers: Towers, around: Around) -> None:
    for part in towers.parts:
        if part.path in towers.roots:
            call = partial(around, part, part.module._call_impl)
            stack.enter_context(substituted(vars(part.module), "_call_impl", call))


def keeping_outputs(outputs: dict[str, list[Any]]) -> Around:
    """Adds the output of each call to `outputs`, under its root's path."""

    def keep(root: Part, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        outputs.setdefault(root.path, []).append(output)
        return output

    return keep
