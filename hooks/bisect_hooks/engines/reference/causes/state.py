"""A convolution's or a recurrence's state: zeroed, stale, shifted, rounded, reset at a chunk, or fed by padding."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.distance import FLOOR, distance, norms, rms, scales
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.measured import Reproduction
from bisect_hooks.core.names import PADDING, is_within
from bisect_hooks.core.types import Site
from bisect_hooks.engines.reference.causes.culprit import NONSENSE, Culprit
from bisect_hooks.modules.state import carried_state

_ADVICE = "Check where the state is stored after a pass, and read before the next."
WHOLE_MODULE_ROUNDINGS = 16  # in u: for a module that is run from its input alone
# It changes one array of a state, and is given that array's offset in the state's row.
Edit = Callable[[torch.Tensor, int], torch.Tensor]


def of_state(culprit: Culprit) -> Iterator[Reproduction]:
    """The state was spoilt after this pass had made it, or else before this pass read it."""
    layer, name = culprit.point.key
    assert layer is not None
    shapes = [slot.array.shape for slot in carried_state(culprit.watcher.cache, layer).get(name, ())]
    made = torch.tensor(culprit.point.expected[0]).split([shape.numel() for shape in shapes])
    offsets = [0, *itertools.accumulate(len(part) for part in made)]
    for words, edit in _edits(culprit, name, back=1):
        try:
            edited = [
                edit(part.view(shape), offset).flatten() for part, shape, offset in zip(made, shapes, offsets)
            ]
        except NONSENSE:
            continue
        if (left := culprit.left_by(torch.cat(edited)[None].numpy())) is not None:
            yield Reproduction("state", f"leaves a {name} that is {words}", _ADVICE, left)
    yield from of_output(culprit)
    yield from _by_factor(culprit, name)


def of_output(culprit: Culprit) -> Iterator[Reproduction]:
    layer = culprit.point.key[0]
    states = carried_state(culprit.watcher.cache, layer) if layer is not None else {}
    if layer is None or not states or culprit.watcher.keeper_of_state(layer) != culprit.path:
        return
    if len(culprit.positions) > 1:
        yield from _in_prefill(culprit, list(states))
        return
    for names in [[name] for name in states] + ([list(states)] if len(states) > 1 else []):
        for edits in zip(*(_edits(culprit, name, back=2) for name in names)):
            claim = f"starts this step from a {' and a '.join(names)} that is {edits[0][0]}"
            change = _edited_before(culprit, dict(zip(names, (edit for _, edit in edits))))
            yield from (
                replace(found, state=names[0]) for found in culprit.test(change, "state", claim, _ADVICE)
            )


def _edits(culprit: Culprit, name: str, back: int) -> Iterator[tuple[str, Edit]]:
    """`back` is how many positions ago the state was that would now be stale."""
    yield "zeroed", lambda array, _: torch.zeros_like(array)
    for format in ("bfloat16", "float16", "float8_e4m3fn"):
        yield f"rounded to {format}", partial(_rounded, getattr(torch, format))
    for axis, shift in itertools.product((-1, -2, 1), (1, -1)):
        yield f"shifted by {shift} along axis {axis}", partial(_shifted, shift, axis)
    yield "transposed", lambda array, _: array.transpose(-1, -2).reshape(array.shape)
    stretch, position = culprit.stretch, culprit.positions[-1] - back
    site = Site(stretch.request, stretch.sequence, stretch.step_of(position), culprit.point.key[0], name)
    rows = stretch.trace.read(site)
    if rows is not None and rows.positions[-1] == position:
        old = torch.tensor(rows.values[-1])
        yield (
            "stale: that of the step before",
            lambda array, at: old[at : at + array.numel()].view(array.shape),
        )


def _rounded(dtype: torch.dtype, array: torch.Tensor, _: int) -> torch.Tensor:
    return array.to(dtype).to(array.dtype)


def _shifted(shift: int, axis: int, array: torch.Tensor, _: int) -> torch.Tensor:
    return array.roll(shift, axis)


def _by_factor(culprit: Culprit, name: str) -> Iterator[Reproduction]:
    expected, actual = culprit.point.expected, culprit.point.given.values
    factor = float(np.vdot(expected, actual) / max(np.vdot(expected, expected), 1e-30))
    if (left := culprit.left_by(factor * expected)) is not None:
        yield Reproduction(
            "state", f"leaves a {name} that is {factor:.4g} times what it should be", _ADVICE, left
        )
    if len(culprit.positions) == 1:

        def scaled(by: float) -> Any:
            return _edited_before(culprit, {name: lambda array, _: array * by})

        if fitted := culprit.fit(scaled, 1.0):
            claim = f"starts this step from a {name} that is {fitted:.4g} times what it was"
            yield from culprit.test(scaled(fitted), "state", claim, _ADVICE)


@contextmanager
def _edited_before(culprit: Culprit, edits: dict[str, Edit]) -> Iterator[None]:
    _edit(culprit, edits)
    yield


def _edit(culprit: Culprit, edits: dict[str, Edit]) -> None:
    assert culprit.point.key[0] is not None
    for name, slots in carried_state(culprit.watcher.cache, culprit.point.key[0]).items():
        offset = 0
        for slot in slots if name in edits else ():
            slot.array.copy_(edits[name](slot.array.clone(), offset))
            offset += slot.array.numel()


def _in_prefill(culprit: Culprit, states: list[str]) -> Iterator[Reproduction]:
    """These run the module by itself, on other rows than the pass has, and so are tested on its output."""
    alone = _Alone.of(culprit)
    if alone is None:
        return
    first, count = int(culprit.point.given.positions[culprit.point.failing][0]), len(culprit.positions)
    for names in [states, *([name] for name in states if len(states) > 1)] if first else ():
        for borders in dict.fromkeys([tuple(range(first, count, first)), (first,)]):
            when = f"every {first} positions" if len(borders) > 1 else f"at position {first}"
            if (left := alone.left_by(alone.hidden.tensor_split(borders, dim=1), names)) is not None:
                claim = f"restarts its {' and '.join(names)} {when}, at the border of a chunk"
                yield Reproduction(
                    "state",
                    claim,
                    "Check that each chunk starts from the state of the one before.",
                    left,
                    names[0],
                )
    padding = alone.padding()
    left = None if padding is None else alone.left_by([torch.cat([padding, alone.hidden], dim=1)], [])
    if left is not None:
        claim = f"lets the padding of a batch into the state of {culprit.path}"
        yield Reproduction(
            "state", claim, "Zero the padded rows before they reach the state.", left, states[0]
        )


class _Alone:
    """The blamed module, called with the arguments that it had but for its input and masks."""

    def __init__(self, culprit: Culprit, args: list[Any], kwargs: dict[str, Any], output: Any) -> None:
        self._culprit, self._args, self._kwargs, self._output = culprit, args, kwargs, output
        self.hidden = args[0] if args else kwargs["hidden_states"]

    @classmethod
    def of(cls, culprit: Culprit) -> _Alone | None:
        calls: list[Any] = []

        @contextmanager
        def noted() -> Iterator[None]:
            with culprit.module.register_forward_pre_hook(
                lambda _, *given: calls.append(given), with_kwargs=True
            ):
                yield

        culprit.values_with(noted())
        inside = [key for key, module in culprit.run.modules.items() if is_within(module, culprit.path)]
        outputs = [culprit.run.points[key] for key in inside if not key[1].endswith("_state")]
        usable = calls and outputs and (calls[0][0] or "hidden_states" in calls[0][1])
        return cls(culprit, list(calls[0][0]), calls[0][1], outputs[-1]) if usable else None

    def padding(self) -> torch.Tensor | None:
        """[1, row, channel]: what stood before this sequence in the side's batch."""
        stretch, layer = self._culprit.stretch, self._culprit.call.unit
        name = f"{self._culprit.path_in_unit}:{PADDING}"
        rows = stretch.trace.read(
            Site(stretch.request, stretch.sequence, stretch.steps.start, layer.layer, name)
        )
        fits = rows is not None and rows.values.size % self.hidden.shape[-1] == 0
        return torch.tensor(rows.values).view(1, -1, self.hidden.shape[-1]) if rows and fits else None

    def left_by(self, chunks: Any, zeroed: list[str]) -> float | None:
        gaps, before = self._gaps(chunks, zeroed), self._gaps([self.hidden], [])
        if gaps is None or before is None:
            return None
        limit = max(WHOLE_MODULE_ROUNDINGS * roundoff(self._output.given.format), 5 * FLOOR)
        return rms(gaps) if gaps.max() <= limit and rms(gaps) < rms(before) / 3 else None

    def _gaps(self, chunks: Any, zeroed: list[str]) -> np.ndarray | None:
        def run() -> torch.Tensor:
            outputs = []
            for chunk in chunks:
                outputs.append(self._call(chunk))
                _edit(self._culprit, dict.fromkeys(zeroed, lambda array, _: torch.zeros_like(array)))
            return torch.cat(outputs, dim=1)[0, -self.hidden.shape[1] :]

        given = self._output.given
        try:
            values = self._culprit.call.instead(run).numpy()[given.positions - self._culprit.positions.start]
            return distance(values, given.values, scales(norms(given.values)))
        except NONSENSE:
            return None

    def _call(self, chunk: torch.Tensor) -> torch.Tensor:
        def without_masks(value: Any) -> Any:
            if value is self.hidden:
                return chunk
            return None if isinstance(value, torch.Tensor) else value

        kwargs = {key: without_masks(value) for key, value in self._kwargs.items()}
        output = self._culprit.module.forward(*map(without_masks, self._args), **kwargs)
        return output[0] if isinstance(output, tuple) else output
