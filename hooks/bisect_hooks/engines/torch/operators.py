"""Logs each operator's result with its line of source and the results that it was made from."""

from __future__ import annotations

import functools
import linecache
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.weak import WeakIdKeyDictionary

import bisect_hooks
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.operators import SKETCH, Contents, Frame, Log, Result, Scope
from bisect_hooks.engines.torch.arrays import format_of
from bisect_hooks.engines.torch.dispatch import (
    OperatorWatcher,
    arguments_of,
    is_attention,
    repeated_to,
    tensors_in,
)
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.state import substituted

MOST_RESULTS = 20_000
LARGEST_SORTED = 1 << 20  # values
LARGEST_SCORES = 1 << 25  # of a fused kernel, whose steps are made again in the open
_SIGNS = 65_521  # a prime, so that their period fits no axis
_WEIGHT = -1  # in place of a result: made from parameters alone
_TORCH, _OURS = (os.path.dirname(str(package.__file__)) + os.sep for package in (torch, bisect_hooks))


class OperatorLog(OperatorWatcher):
    def __init__(self, model: Any, layout: Layout, scope: Scope) -> None:
        super().__init__()
        self._model, self._layout, self._scope = model, layout, scope
        self._results: list[Result] = []
        self._sketches: list[torch.Tensor] = []
        self._places = WeakIdKeyDictionary()  # by tensor: its latest result
        # By storage: the results written into it in place. Their tensors are kept, or its address could come again.
        self._writes: dict[int, list[tuple[int, torch.Tensor]]] = {}
        self._given: list[int] = []
        self._outputs: list[int] = []
        self._in_pass = self._logging = False

    def install(self, stack: ExitStack, generation: Generation) -> None:
        if generation.request.index != self._scope.request:
            return
        self._generation, model = generation, self._model
        if hasattr(model.generation_config, "prefill_chunk_size"):
            settings = vars(model.generation_config)
            stack.enter_context(substituted(settings, "prefill_chunk_size", self._scope.chunk))
        stack.enter_context(model.register_forward_pre_hook(self._begin_pass, prepend=True))
        for number, layer in enumerate(self._layout.layers):
            if number != self._scope.layer:
                stack.enter_context(layer.module.register_forward_pre_hook(self._pause, prepend=True))
                stack.enter_context(layer.module.register_forward_hook(self._resume))
        self._mark_borders(stack)
        stack.enter_context(model.register_forward_hook(self._end_pass))
        stack.enter_context(self)

    def write(self, folder: Path) -> None:
        package = os.path.dirname(transformers.__file__)
        contents = Contents(tuple(self._results), tuple(self._given), tuple(self._outputs), package)
        sketches = [sketch.numpy() for sketch in self._sketches]
        Log(contents, np.array(sketches, np.float32).reshape(-1, 2, SKETCH)).write(folder)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        frames = _frames() if self._logging else ()
        if not frames:
            return operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        read = list(tensors_in((args, kwargs)))
        reads_only_shapes = name.endswith("_like") or name.startswith("new_")
        inputs = [] if reads_only_shapes else [self._place_of(tensor) for tensor in read]
        result = operator(*args, **kwargs)
        if is_attention(name):
            for step in _steps_of_attention(arguments_of(operator, args, kwargs)):
                self._add(step, name, (), ())
        made = result[0] if is_attention(name) and isinstance(result, tuple) else result
        for tensor in tensors_in(made):
            if set(inputs) == {_WEIGHT}:
                self._places[tensor] = _WEIGHT
            elif tensor.numel() and "empty" not in name:
                self._places[tensor] = place = self._add(tensor, name, inputs, frames)
                if operator._schema.is_mutable:
                    self._writes.setdefault(_address(tensor), []).append((place, tensor))
        return result

    def _mark_borders(self, stack: ExitStack) -> None:
        """The module's input is taken before a patch's hooks, and its output after them."""
        try:
            module = self._model.get_submodule(self._scope.module)
        except AttributeError:
            raise Refusal(f"The model has no module {self._scope.module}.") from None
        if self._scope.tensor == "embed":  # it is whatever reaches the first layer
            first, hook = self._layout.layers[0].module, partial(self._mark_input, self._outputs)
            stack.enter_context(first.register_forward_pre_hook(hook, with_kwargs=True))
            return
        hook = partial(self._mark_input, self._given)
        stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
        last = self._model if self._scope.tensor == "logits" else module
        stack.enter_context(last.register_forward_hook(self._mark_output))

    def _mark_input(self, marks: list[int], module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._mark(marks, list(tensors_in((kwargs.get("hidden_states"), args, kwargs)))[:1])

    def _mark_output(self, module: Any, args: Any, output: Any) -> None:
        tensors = list(tensors_in(output))
        is_choice = any(not tensor.is_floating_point() for tensor in tensors)  # a router's all count
        self._mark(self._outputs, tensors if is_choice else tensors[:1])

    def _mark(self, marks: list[int], tensors: Sequence[torch.Tensor]) -> None:
        if self._in_pass and (self._logging or self._scope.tensor == "embed"):
            marks += [place for place in map(self._place_of, tensors) if place != _WEIGHT]

    def _begin_pass(self, *_: Any) -> None:
        self._in_pass = self._logging = self._generation.step in self._scope.steps

    def _end_pass(self, *_: Any) -> None:
        self._in_pass = self._logging = False

    def _pause(self, module: Any, args: Any) -> None:
        layers, own = self._layout.layers, self._scope.layer
        self._logging = self._in_pass and own is not None and module is layers[own].module

    def _resume(self, *_: Any) -> None:
        self._logging = self._in_pass

    def _place_of(self, tensor: torch.Tensor) -> int:
        place = self._places.get(tensor)
        if place == _WEIGHT or isinstance(tensor, torch.nn.Parameter) or not tensor.numel():
            return _WEIGHT
        earlier = [] if place is None else [place]
        since = [
            write for write, _ in self._writes.get(_address(tensor), ()) if place is None or write > place
        ]
        if since:  # written to through another view
            last = self._results[since[-1]]
            place = self._add(tensor, last.operator, earlier + since, last.frames)
        elif place is None:
            place = self._add(tensor, "", (), ())
        self._places[tensor] = place
        return place

    def _add(self, tensor: torch.Tensor, name: str, inputs: Sequence[int], frames: tuple[Frame, ...]) -> int:
        if len(self._results) == MOST_RESULTS:
            raise Refusal(f"The module runs more than {MOST_RESULTS:,} operators.")
        values, format, lost = _comparable(tensor.detach())
        in_order = _sketch(values)
        by_size = _sketch(values.sort().values) if len(values) <= LARGEST_SORTED else in_order
        self._sketches.append(torch.stack([in_order, by_size]).cpu())
        self._results.append(
            Result(
                name,
                tuple(dict.fromkeys(place for place in inputs if place != _WEIGHT)),
                frames,
                self._generation.step,
                tuple(size for size in tensor.shape if size != 1),
                format,
                float(values.norm()),
                float(values.abs().max()),
                lost,
            )
        )
        return len(self._results) - 1


def _frames() -> tuple[Frame, ...]:
    """Of the model's code that called the operator. Empty if the caller is a hook of ours."""
    found: list[Frame] = []
    frame: Any = sys._getframe(2)
    while frame and len(found) < 2:
        file = frame.f_code.co_filename
        if file.startswith(_OURS) and not found:
            return ()
        is_model_code = not file.startswith((_TORCH, _OURS, "<")) and Path(file).parent.name != "utils"
        if is_model_code and all(file != earlier.file for earlier in found):
            found.append(Frame(file, frame.f_lineno, linecache.getline(file, frame.f_lineno).strip()))
            is_a_forward = frame.f_code.co_name == "forward" and "activations" not in file
            if is_a_forward or "modeling_" in file:
                break
        frame = frame.f_back
    return tuple(found)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _comparable(tensor: torch.Tensor) -> tuple[torch.Tensor, str, int]:
    """Its values in a row, its format, and how many are lost. Releases write a mask in many ways; here in one."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    values = tensor.flatten().float()
    if not tensor.is_floating_point():
        return values, "mask" if tensor.dtype is torch.bool else "int", 0
    hidden = values <= torch.finfo(tensor.dtype).min / 2
    if hidden.any() and (hidden | (values == 0)).all():
        return (~hidden).float(), "mask", 0
    lost = ~hidden & ~(values.abs() < 1e15)
    return values.masked_fill(hidden | lost, 0), format_of(tensor.dtype), int(lost.sum())


def _sketch(values: torch.Tensor) -> torch.Tensor:
    """Sums with random signs, which keep the distance between two rows of values."""
    signs = _signs().to(values.device)
    signs = signs.repeat(math.ceil(len(values) / _SIGNS)) if len(values) > _SIGNS else signs
    signed = torch.nn.functional.pad(values * signs[: len(values)], (0, -len(values) % SKETCH))
    return signed.view(-1, SKETCH).sum(0)


@functools.cache
def _signs() -> torch.Tensor:
    return torch.tensor(np.random.RandomState(0).choice([-1.0, 1.0], _SIGNS).tolist())


def _steps_of_attention(given: dict[str, Any]) -> Iterator[torch.Tensor]:
    """What eager attention would have made on the way, so that another side's steps have something to match."""
    query = given["query"]
    if query.shape[:-1].numel() * given["key"].shape[-2] > LARGEST_SCORES:
        return
    key, value = repeated_to(given["key"], query), repeated_to(given["value"], query)
    products = query.float() @ key.transpose(-1, -2)
    scores = products * (given.get("scale") or query.shape[-1] ** -0.5)
    mask = given.get("attn_mask", given.get("attn_bias"))
    if mask is None:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        mask = mask.tril() if given.get("is_causal") else mask
    if mask.dtype is torch.bool:
        masked = scores.masked_fill(~mask, -torch.inf)
    else:
        masked = (scores + mask).masked_fill(mask <= torch.finfo(mask.dtype).min / 2, -torch.inf)
    yield from (key, value, products, scores, mask, masked, masked.softmax(-1).nan_to_num(0))
