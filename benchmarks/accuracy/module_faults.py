"""Faults in any module or state of a transformers model, made through the torch engine's `patch` setting."""

from __future__ import annotations

from typing import Any

import torch

from bisect_hooks.modules.state import carried_state, is_cache


def edit_output(model: Any, path: str, how: str, size: float = 0.0) -> None:
    def hook(module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        x = output[0] if isinstance(output, tuple) else output
        if how == "gain":
            x = x * (1 + size)
        elif how == "noise":
            pattern = torch.randn(x.shape[-1], generator=torch.Generator().manual_seed(0))
            x = (x * (1 + size * pattern)).to(x.dtype)
        elif how == "zeros":
            x = torch.zeros_like(x)
        elif how == "relu":
            x = args[0].relu()
        else:
            x = [*args, *kwargs.values()][0]
        return (x, *output[1:]) if isinstance(output, tuple) else x

    model.get_submodule(path).register_forward_hook(hook, with_kwargs=True)


def set_attribute(model: Any, path: str, name: str, value: Any, hidden: bool = False) -> None:
    """With `hidden`, the attribute has its right value except while the module runs, as if the code were wrong."""
    module = model.get_submodule(path)
    right = getattr(module, name)
    if hidden:
        module.register_forward_pre_hook(lambda *_: setattr(module, name, value))
        module.register_forward_hook(lambda *_: setattr(module, name, right))
    else:
        setattr(module, name, value)


def ignore_array(model: Any, path: str, name: str) -> None:
    """A bias that is loaded, and then not used."""
    module = model.get_submodule(path)
    array = getattr(module, name)
    right = array.data
    module.register_forward_pre_hook(lambda *_: setattr(array, "data", torch.zeros_like(right)))
    module.register_forward_hook(lambda *_: setattr(array, "data", right))


def spoil_state(model: Any, path: str, layer: int, name: str, how: str, step: int, before: bool) -> None:
    """At one decode step, before the module reads its state or after it has written it."""
    module, seen = model.get_submodule(path), {"step": 0, "earlier": []}

    def arrays(args: Any, kwargs: Any) -> list[torch.Tensor]:
        cache = next(value for value in (*args, *kwargs.values()) if is_cache(value))
        return [slot.array for slot in carried_state(cache, layer).get(name, ())]

    def spoil(held: list[torch.Tensor], earlier: int) -> None:
        for number, array in enumerate(held if seen["step"] == step else ()):
            if how == "zeroed":
                array.zero_()
            elif how == "rounded":
                array.copy_(array.bfloat16())
            elif how == "shifted":
                array.copy_(array.roll(1, -1))
            else:
                array.copy_(seen["earlier"][earlier][number])

    def enter(_: Any, args: Any, kwargs: Any) -> None:
        is_prefill = [*args, *kwargs.values()][0].shape[1] > 1
        seen["step"] = 0 if is_prefill else seen["step"] + 1
        if before:
            spoil(arrays(args, kwargs), -2)

    def leave(_: Any, args: Any, kwargs: Any, output: Any) -> None:
        if not before:
            spoil(arrays(args, kwargs), -1)
        seen["earlier"] = [*seen["earlier"][-1:], [array.clone() for array in arrays(args, kwargs)]]

    module.register_forward_pre_hook(enter, with_kwargs=True)
    module.register_forward_hook(leave, with_kwargs=True)


def overwrite_key(model: Any, path: str, layer: int, position: int) -> None:
    """After the prefill, one cached key or latent becomes its neighbour's."""

    def leave(_: Any, args: Any, kwargs: Any, output: Any) -> None:
        if [*args, *kwargs.values()][0].shape[1] > 1:
            keys = next(value for value in (*args, *kwargs.values()) if is_cache(value)).layers[layer].keys
            keys[:, :, position] = keys[:, :, position - 1]

    model.get_submodule(path).register_forward_hook(leave, with_kwargs=True)
