"""Judges towers that a side does not show as one span: from its pixels to what its first layer is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from bisect_hooks.core.distance import FLOOR, distance, median, norms, scales
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import FLOATS, roundoff
from bisect_hooks.core.measured import Explanation, Measured, TowerPoint, to_rows, to_tower_rows
from bisect_hooks.core.processed import same_layout
from bisect_hooks.core.towers import EMBEDDINGS, tower_site
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Rows
from bisect_hooks.engines.reference.call import TWINS, Reached
from bisect_hooks.engines.reference.points import LEAST_ROUNDINGS, MARGIN
from bisect_hooks.engines.reference.roots import Around, keeping_outputs, wrap_roots
from bisect_hooks.engines.reference.side import Stretch
from bisect_hooks.engines.reference.twin import Arithmetic, Twin
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.arrays import is_float
from bisect_hooks.engines.torch.towers.inputs import Inputs
from bisect_hooks.engines.torch.towers.structure import Towers

_OF_THE_SEQUENCE = ("inputs_embeds", "attention_mask", "position_ids")  # a decoder's arguments


def with_pixels_of_side(own: Inputs, shown: Inputs) -> Inputs:
    """The reference's own arguments, with the side's values where it shows them."""
    fitting = {
        key: shown[key].reshape(own[key].shape) for key in own if same_layout(own[key], shown.get(key))
    }
    if not fitting:
        raise Refusal(
            "a side does not show the pixels that its tower is given, in the shape that they have here"
        )
    return {**own, **fitting}


class TowerSpan:
    """Of one sequence. `positions` are those in whose place the model puts what it makes of the files."""

    def __init__(
        self,
        side: Trace,
        request: int,
        sequence: int,
        positions: Sequence[int],
        towers: Towers,
        first_layer: torch.nn.Module,
        weights: StoredWeights,
    ) -> None:
        self._side, self._place, self.positions = side, (request, sequence), positions
        self._towers, self._first_layer, self._weights = towers, first_layer, weights
        self._arithmetic = _arithmetic_of(side.manifest.description)
        self.outputs: dict[str, list[Any]] = {}  # by a root's path, for each of its calls
        self.rows: list[Rows] = []
        self.points: list[TowerPoint] = []
        self.explanations: list[Explanation] = []

    def judge(self, drive: Callable[[], None]) -> None:
        """`drive` starts the generation."""
        with self._weights.rounded(list(self._towers.parameters().values()), lambda name: torch.float32):
            own = self._embeddings(drive, keeping_outputs(self.outputs))
            given = Stretch(self._side, *self._place, range(1)).given(
                None, "embed", np.arange(len(own)), own.shape[1]
            )
            if given is None or not self.outputs or not self.positions:
                raise Refusal("a side does not show what its first layer is given for the image")
            kept = np.isin(given.positions, self.positions)  # a prefix cache may have spared it some
            positions, actual = given.positions[kept], given.values[kept]
            expected = own[positions]
            scale = scales(norms(expected))
            errors = distance(expected, actual, scale)
            floor = max(LEAST_ROUNDINGS * roundoff(self._arithmetic.narrow), FLOOR)
            allowances, of_twins = np.full(len(errors), floor), np.zeros(len(errors))
            for seed in range(TWINS):
                if (errors > allowances).any():
                    drawn = self._embeddings(drive, partial(self._as_twin, seed))[positions]
                    of_twins = np.fmax(of_twins, np.nan_to_num(distance(expected, drawn, scale), posinf=0.0))
                    allowances = np.maximum(_allowances(errors, of_twins), floor)
        site = tower_site(*self._place, EMBEDDINGS)
        self.points.append(TowerPoint(*self._place, EMBEDDINGS, "", None, None, False, tuple(self.outputs)))
        self.rows.append(to_tower_rows(site, positions, errors, allowances))
        if (errors > allowances).any():
            steps = np.zeros_like(positions)
            measured = Measured(steps, positions, expected, actual, scale, allowances, given.format)
            self.rows.append(to_rows(site, measured))

    def _embeddings(self, drive: Callable[[], None], around: Around) -> np.ndarray:
        """[position, channel]: the first layer's input."""
        found: list[torch.Tensor] = []

        def stop(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            found.append(next(filter(is_float, (*args, *kwargs.values()))))
            raise Reached

        with ExitStack() as stack, torch.no_grad(), suppress(Reached):
            wrap_roots(stack, self._towers, around)
            if decoder := self._towers.decoder:
                stack.enter_context(decoder.module.register_forward_pre_hook(_one_way_in, with_kwargs=True))
            stack.enter_context(self._first_layer.register_forward_pre_hook(stop, with_kwargs=True))
            drive()
        return found[0][0].float().numpy()

    def _as_twin(self, seed: int, root: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        dtype, twin = getattr(torch, self._arithmetic.dtype), Twin(self._arithmetic, seed)
        narrow_args, narrow_kwargs = _cast((args, kwargs), dtype)
        # The CPU may lack an operator in the side's format, and a side may keep wide what overflows here.
        with suppress(RuntimeError, TypeError), self._twinned(root.module, dtype, twin):
            output = call(*narrow_args, **narrow_kwargs)
            if twin.overflow is None:
                return _cast(output, torch.float32)
        with Twin(self._arithmetic, seed).in_float32():
            return call(*args, **kwargs)

    @contextmanager
    def _twinned(self, module: torch.nn.Module, dtype: torch.dtype, twin: Twin) -> Iterator[None]:
        with self._weights.narrowed(module, lambda name: dtype), twin:
            yield


def _allowances(errors: np.ndarray, of_twins: np.ndarray) -> np.ndarray:
    """Over many layers rounding grows far in a few rows, and not in the same ones each time.

    So a row may be as far off as the twins' worst, for as long as the usual row is no further off than theirs.
    """
    usual = median(of_twins)
    if median(errors) > MARGIN * usual:
        return MARGIN * np.maximum(of_twins, usual)
    return np.full(len(errors), MARGIN * of_twins.max())


def _arithmetic_of(side: Description) -> Arithmetic:
    own, format = Arithmetic.of(side), side.tower_format or side.dtype
    if format in FLOATS:
        return replace(own, dtype=format, attention_inputs="float32")
    return replace(own, dtype="float16", attention_inputs="float32", inputs="int8/32", weights=format)


def _one_way_in(decoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """What reaches later layers past the first one's input would be the reference's own, and not the side's."""
    for key, value in kwargs.items():
        if key not in _OF_THE_SEQUENCE and any(map(is_float, tree_leaves(value))):
            raise Refusal(f"its decoder is also given {key}, which a side does not show")


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if is_float(each) else each, values)
