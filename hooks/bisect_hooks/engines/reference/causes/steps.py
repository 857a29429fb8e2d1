"""A step that is left out or swapped for another: a child module, a weight, or one operator of the module's code."""

from __future__ import annotations

import linecache
import operator
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bisect_hooks.core.measured import Reproduction
from bisect_hooks.engines.reference.causes.culprit import Culprit, with_attribute, with_output
from bisect_hooks.engines.reference.causes.routing import is_routing
from bisect_hooks.modules.places import ACTIVATIONS

MOST_OPERATORS = 40
_SKIPPED = "Look for a step that this engine or patch leaves out."
_ACTIVATION = "Check the activation that the config names, and which function the engine maps that name to."
_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "SiLU": functional.silu,
    "the exact GELU": functional.gelu,
    "the tanh form of GELU": partial(functional.gelu, approximate="tanh"),
    "the sigmoid form of GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "ReLU": functional.relu,
    "squared ReLU": lambda x: functional.relu(x).square(),
    "a sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_SWAPPABLE = {"silu", "gelu", "relu", "sigmoid", "tanh", "softplus"}
_SKIPPABLE = {
    *_SWAPPABLE,
    "add",
    "sub",
    "mul",
    "div",
    "clamp",
    "clip",
    "normalize",
    "masked_fill",
    "exp",
    "softmax",
}
Step = tuple[str, str, int]  # an operator, and the file and line that call it


def children(culprit: Culprit) -> Iterator[Reproduction]:
    judged = set(culprit.run.modules.values()) - {culprit.path}
    for inside, module in culprit.parts():
        path = f"{culprit.path}.{inside}".rstrip(".")
        if any(path.startswith(f"{other}.") for other in judged if other.startswith(f"{culprit.path}.")):
            continue  # inside a child that was judged by itself
        if _is_activation(path, module):
            for name, function in _FUNCTIONS.items():
                change = with_output(module, partial(_of_input, function))
                yield from culprit.test(change, "activation", f"applies {name} in {path}", _ACTIVATION)
        if "forward" in vars(type(module)):
            claim = f"leaves out {path}, and passes its input on"
            yield from culprit.test(with_output(module, _passed_on), "skipped", claim, _SKIPPED)
            claim = f"leaves out what {path} adds" if inside else f"puts out zeros in {path}"
            yield from culprit.test(_with_final_output(module, _zeros), "skipped", claim, _SKIPPED)
        if path not in judged:
            yield from _weights(culprit, path, module)


def _weights(culprit: Culprit, path: str, module: torch.nn.Module) -> Iterator[Reproduction]:
    for name, array in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if array.is_floating_point() and array.numel() == max(array.shape, default=1):  # a bias or a gain
            kind = "routing" if is_routing(module) else "skipped"
            for neutral in (0.0, 1.0):
                change = with_attribute(array, "data", torch.full_like(array, neutral))
                yield from culprit.test(change, kind, f"leaves out {path}.{name}", _SKIPPED)


def operators(culprit: Culprit) -> Iterator[Reproduction]:
    census = _Operators(None, None)
    culprit.values_with(_within(culprit.module, census))
    for step in list(census.steps)[-MOST_OPERATORS:]:
        name, file, number = step
        place = f"{os.path.basename(file)}:{number} (`{linecache.getline(file, number).strip()[:100]}`)"
        for other, function in _FUNCTIONS.items() if name in _SWAPPABLE else ():
            kind = "routing" if is_routing(culprit.module) else "activation"
            change = _within(culprit.module, _Operators(step, partial(_of_first, function)))
            yield from culprit.test(
                change, kind, f"applies {other} in place of the {name} at {place}", _ACTIVATION
            )
        for operand in (0, 1) if name in ("add", "mul") else (0,):
            change = _within(culprit.module, _Operators(step, operator.itemgetter(operand)))
            yield from culprit.test(change, "skipped", f"leaves out the {name} at {place}", _SKIPPED)


def _of_first(function: Callable[[Any], Any], operands: Any) -> Any:
    return function(operands[0])


class _Operators(TorchFunctionMode):
    """Lists the steps that could be left out, and puts `instead` in the place of one."""

    def __init__(self, step: Step | None, instead: Callable[[Any], Any] | None) -> None:
        super().__init__()
        self._step, self._instead = step, instead
        self.steps: dict[Step, None] = {}
        self.active = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "").strip("_").replace("truediv", "div")
        if (
            not self.active
            or name not in _SKIPPABLE
            or getattr(result, "ndim", 0) < 2
            or not result.is_floating_point()
        ):
            return result
        frame: Any = sys._getframe(1)
        while frame and str(frame.f_globals.get("__name__")).startswith("torch."):
            frame = frame.f_back
        if frame is None or str(frame.f_globals.get("__name__")).startswith("bisect_hooks"):
            return result
        step = name, frame.f_code.co_filename, frame.f_lineno
        self.steps[step] = None
        if step != self._step or self._instead is None:
            return result
        return self._instead(args).expand_as(result).clone()


@contextmanager
def _within(module: torch.nn.Module, mode: _Operators) -> Iterator[None]:
    with (
        module.register_forward_pre_hook(lambda *_: setattr(mode, "active", True)),
        module.register_forward_hook(lambda *_: setattr(mode, "active", False), prepend=True),
        mode,
    ):
        yield


@contextmanager
def _with_final_output(module: torch.nn.Module, make: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Before the tap and after it, for a side that computes a child and then does not use it."""
    with with_output(module, make), module.register_forward_hook(lambda _, args, output: make(None, output)):
        yield


def _is_activation(path: str, module: torch.nn.Module) -> bool:
    named = path.rpartition(".")[2] in ACTIVATIONS or "activation" in type(module).__module__
    return named and next(module.parameters(), None) is None


def _passed_on(given: Any, output: Any) -> Any:
    first = output[0] if isinstance(output, tuple) else output
    if given.shape != first.shape:
        raise ValueError("its input could not stand in for its output")
    given = given.clone()  # or it would pass for the input's alias, and not be offered
    return (given, *output[1:]) if isinstance(output, tuple) else given


def _zeros(given: Any, output: Any) -> Any:
    return (
        (torch.zeros_like(output[0]), *output[1:]) if isinstance(output, tuple) else torch.zeros_like(output)
    )


def _of_input(function: Callable[[Any], Any], given: Any, output: Any) -> Any:
    return function(given)
