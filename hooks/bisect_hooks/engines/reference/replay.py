"""Takes a side through the reference, which at each point keeps its own value and goes on from the side's.

The points are every module's inputs and outputs, the arguments of the attention kernel, and what the cache is
given and holds. In a mixture they include the router's logits, its choice and its weights; experts that are a
list of modules, as in transformers 4, are judged together. A state is compared with what the reference makes
of the side's previous state. An indexer's keys in a padded batch, and cache entries that pool several tokens,
are judged only by the module that reads them.

Each sequence runs alone, and where it can as one prefill, so that the reference shares no fault of the side's
padding, chunks or cache. It runs in A's release of transformers, without A's patch, kernels or device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from bisect_hooks.core.arithmetic import split_roundings
from bisect_hooks.core.distance import FLOOR, median, norms
from bisect_hooks.core.formats import coarsest, roundoff, widen
from bisect_hooks.core.measured import Explanation, Measured, Reproduction, to_rows
from bisect_hooks.core.names import BY_POSITION, STATES, is_within, label
from bisect_hooks.core.tap import HOST, Arrays
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Origin, Rows, Shard, Site
from bisect_hooks.engines.reference.attention import in_blocks
from bisect_hooks.engines.reference.call import Call, Reached, Run, Surroundings
from bisect_hooks.engines.reference.causes import explain
from bisect_hooks.engines.reference.causes.culprit import Culprit
from bisect_hooks.engines.reference.conventions import without_conventions
from bisect_hooks.engines.reference.pairs import PAIRED, in_reference_order
from bisect_hooks.engines.reference.points import LEAST_ROUNDINGS, Key, Point
from bisect_hooks.engines.reference.quantized import HeldWeights
from bisect_hooks.engines.reference.side import LONG_PASS, Given, Stretch
from bisect_hooks.engines.reference.state_layouts import StateLayouts
from bisect_hooks.engines.reference.twin import Arithmetic, Twin
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.attention import AttentionWatcher
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Member
from bisect_hooks.modules.state import carried_state

OUTER_ROUNDINGS = 4  # in u: for the few operations between the layers, which have no twin
MOST_EXPLAINED = 6  # points of one sequence whose causes are tested
_ROTATED = ("q_rope", "k_rope", "k_cache:input", "attn:query", "attn:key")


@dataclass
class Learned:
    """What the passes over one sequence have shown so far."""

    conventions: set[str] = field(default_factory=set)
    explanations: list[Explanation] = field(default_factory=list)
    usual_errors: dict[Key, float] = field(default_factory=dict)
    usual_norms: dict[Key, float] = field(default_factory=dict)
    layouts: StateLayouts = field(default_factory=StateLayouts)


class Replay:
    """The tap of the reference's own generation, and the wrapper round each of its layers."""

    replaces = True

    def __init__(
        self,
        stretch: Stretch,
        weights: StoredWeights,
        held: HeldWeights,
        origins: Mapping[str, Origin],
        learned: Learned,
        writer: TraceWriter,
        foreign: bool,
        of_towers: Sequence[int] = (),
    ) -> None:
        """`of_towers` is as `Ran.judged`."""
        self._of_towers = of_towers
        self._stretch, self._weights, self._origins, self._learned = stretch, weights, origins, learned
        self._writer, self._foreign, self._held = writer, foreign, held
        self._side = stretch.trace.manifest.description
        self._arithmetic = Arithmetic.of(self._side)
        self._kept_wide = {w.name for w in stretch.trace.manifest.weights.values() if w.format == "float32"}
        self._given: dict[Key, Given | None] = {}  # for the call under way
        self._state_formats: dict[Key, str] = {}
        self._run: Run | None = None
        self._unit: Member | None = None
        self._before_layers = True
        self.failed = False

    def attach(self, generation: Generation, watcher: AttentionWatcher) -> None:
        self._generation, self._watcher = generation, watcher
        watcher.around_kernel = self._attend

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> Rows | None:
        key, run = (site.layer, site.tensor), self._run
        if run and run.twin and site.tensor == "attn":
            run.twin.attending = False  # a batched product that follows is with weights, such as the experts'
        if site.tensor in BY_POSITION or (run and (run.silent or site.tensor in run.left_out)):
            return None
        if site.tensor in STATES and self._spans_steps():
            return None  # the side's has been rounded once more for each step
        if run is None or key not in self._given:
            self._given[key] = self._read(site, positions, values, arrays)
        given = self._given[key]
        if given is None or given.values.shape[1] != values.shape[1]:
            return None
        own = widen(arrays.take(values, given.positions - positions[0]))
        if key == (None, "embed") and self._of_towers:
            own = np.where(np.isin(given.positions, self._of_towers)[:, None], given.values, own)
        if site.tensor in PAIRED and self._side.operations and self._side.spec:
            given = self._given[key] = in_reference_order(given, own, self._side.spec.head_dim)
        if run is None:
            self._write(self._point(key, given, own, whole_numbers=False))
        elif run.twin is None:
            run.points[key] = self._point(key, given, own, not values.is_floating_point())
            run.modules[key] = self._module_of(key)
            if key == run.until:
                raise Reached
        else:
            run.keep_twins(key, own)
        if site.tensor in STATES and given.format == self._arithmetic.narrow:
            self._state_formats[key] = given.format
        return Rows(site, given.positions, given.values)

    def call(self, unit: Member, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In place of the call of a layer, or of a module outside the layers."""
        if self._unit is not None:  # a module that a layer shares with the model round it
            return function(*args, **kwargs)
        around = Surroundings(self._begin, self._new_twin, self._in_side_format, self._generation.offered)
        self._unit, self._given = unit, {}
        if unit.layer is not None or isinstance(unit.module, torch.nn.Embedding):
            self._before_layers = unit.layer is None
        try:
            call = Call(unit, function, args, kwargs, around)
            run = self._first_run(call)
            call.measure(run)
            run = without_conventions(
                call, run, self._foreign, {found.tensor for found in self._learned.explanations}
            )
            self._explain(call, run)
        finally:
            self._unit = None
        self._learned.conventions.update(run.left_out)
        for key, point in run.points.items():
            self._learned.usual_errors[key] = point.usual
            self._write(point)
        if self._generation.end - self._generation.start >= LONG_PASS:
            self._stretch.trace.release()
        return run.output

    def _read(self, site: Site, positions: np.ndarray, values: Any, arrays: Arrays) -> Given | None:
        if site.tensor not in STATES or site.layer is None or self._side.engine in ("torch", "reference"):
            return self._stretch.given(site.layer, site.tensor, positions, values.shape[1])
        given = self._stretch.given(site.layer, site.tensor, positions, None)
        shapes = [
            slot.array.shape[1:] for slot in carried_state(self._watcher.cache, site.layer)[site.tensor]
        ]
        own = widen(arrays.take(values, None))
        return given and self._learned.layouts.as_ours(site.tensor, given, own, shapes)

    def _first_run(self, call: Call) -> Run:
        try:
            return call.run(set(self._learned.conventions))
        except (RuntimeError, IndexError):
            # Indices that count a padded batch's columns, or in another release's way, may point nowhere here.
            indices = {key[1] for key, given in self._given.items() if given and _are_whole(given.values)}
            if not indices:
                raise
            return call.run(self._learned.conventions | indices)

    def _explain(self, call: Call, run: Run) -> None:
        """Each module's first failing point, and its state, unless an earlier layer has shown the same as early."""
        done, stretch = self._learned.explanations, self._stretch
        modules: set[str] = set()
        for key in run.failing():
            point, path = run.points[key], run.modules[key]
            step = int(point.given.steps[point.failing][0])
            is_new = key[1] in STATES or path not in modules
            modules.add(path)
            shown_earlier = any(found.tensor == key[1] and found.step <= step for found in done)
            if not is_new or shown_earlier or len(done) >= MOST_EXPLAINED:
                continue
            causes: list[Reproduction] = []
            if self._is_inside(key):
                positions = range(self._generation.first, self._generation.end)
                causes = explain(Culprit(call, run, point, path, stretch, self._watcher, positions))
            done.append(Explanation(stretch.request, stretch.sequence, step, *key, tuple(causes)))

    def _spans_steps(self) -> bool:
        generation = self._generation
        return self._stretch.step_of(generation.start) != self._stretch.step_of(generation.end - 1)

    def _point(self, key: Key, given: Given, expected: np.ndarray, whole_numbers: bool) -> Point:
        lengths, learned = norms(expected), self._learned
        if len(lengths) > 1:
            learned.usual_norms[key] = median(lengths)
        scale = np.maximum(lengths, max(learned.usual_norms.get(key, 0.0), 1e-30))
        # A state that is kept narrower than the model is a fault, and must not set its own allowance.
        made_in = self._side.dtype if key[1] in STATES else given.format
        weight = self._held.rounding_of(key[1]) if key[0] is None else "float32"
        u = roundoff(coarsest([self._side.dtype, self._side.matmul, made_in, weight]))
        floor = np.full(
            len(scale), max(u * (LEAST_ROUNDINGS if self._is_inside(key) else OUTER_ROUNDINGS), FLOOR)
        )
        if key[0] is None and self._before_layers:
            # A side may not show its table's own output, so that rounding counts up to the first layer.
            floor = np.maximum(floor, OUTER_ROUNDINGS * roundoff(self._held.rounding_of("embed")))
        if not self._is_inside(key):
            floor += self._device_error(key, u)
        if key[1] in _ROTATED:
            floor += roundoff(self._side.angles) * given.positions  # an angle is a rounded product
        usual, in_full = learned.usual_errors.get(key, 0.0), self._stretch.in_full(given.positions)
        return Point(key, given, expected, scale, floor, whole_numbers, usual, in_full)

    def _device_error(self, key: Key, u: float) -> float:
        """What the side's device may add at a point that has no twin."""
        error = u * split_roundings(self._side.split_sums) + self._side.approximation
        if key[1] not in ("embed", "logits"):  # it may be a convolution's, such as an image's patches
            error += OUTER_ROUNDINGS * max(roundoff(self._side.convolution) - u, 0.0)
        return error

    def _is_inside(self, key: Key) -> bool:
        """Whether the call under way makes this point, so that its twin can measure it."""
        return self._unit is not None and is_within(self._module_of(key), self._unit.path)

    def _module_of(self, key: Key) -> str:
        origin = self._origins.get(label(key[0], key[1].partition(":call")[0]))
        return (origin and origin.module) or ""

    def _write(self, point: Point) -> None:
        given, stretch = point.given, self._stretch
        self.failed |= bool(point.failing.any())
        measured = Measured(
            given.steps,
            given.positions,
            point.expected,
            given.values,
            point.scale,
            point.allowances,
            given.format,
        )
        self._writer.add(
            to_rows(Site(stretch.request, stretch.sequence, int(given.steps[0]), *point.key), measured)
        )

    def _begin(self, run: Run | None) -> None:
        self._run = run

    def _new_twin(self, seed: int, earlier: Twin | None) -> Twin:
        assert self._unit is not None
        layer = self._unit.layer
        arithmetic = replace(
            self._arithmetic,
            attention_inputs=coarsest(
                [self._arithmetic.attention_inputs, *self._stretch.cache_formats(layer)]
            ),
            inputs=self._held.input_format(layer),
            weights=self._held.unknown_format(layer),
        )
        twin = Twin(arithmetic, seed + 1000 * self._generation.end, earlier)
        # Older attention modules call no kernel that could be watched.
        twin.attending = label(layer, "attn") in self._origins
        return twin

    @contextmanager
    def _in_side_format(self, unit: Member) -> Iterator[torch.dtype]:
        dtype, arithmetic = getattr(torch, self._arithmetic.dtype), self._arithmetic
        with ExitStack() as stack:
            if dtype is not torch.float32:
                stack.enter_context(
                    self._weights.narrowed(
                        unit.module, lambda name: torch.float32 if name in self._kept_wide else dtype
                    )
                )
            narrow = getattr(torch, arithmetic.narrow)
            stack.enter_context(torch.autocast("cpu", narrow) if arithmetic.autocast else nullcontext())
            states = carried_state(self._watcher.cache, unit.layer) if unit.layer is not None else {}
            for name, slots in states.items():
                format = self._state_formats.get((unit.layer, name), "float32")
                for slot in slots:
                    if isinstance(slot.holder, dict | list):  # the next run's snapshot puts the array back
                        slot.holder[slot.key] = slot.array.to(getattr(torch, format, torch.float32))
            yield dtype

    def _attend(self, kernel: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """The twin of a fused kernel keeps its scores in float32."""
        twin = self._run and self._run.twin
        if not twin:
            return in_blocks(kernel, module, *args, **kwargs)
        is_wide = twin.stays_wide or self._arithmetic.dtype == "float32"
        if is_wide or not self._arithmetic.exact_scores or twin.has_narrow_cache:
            with twin.in_attention():
                return in_blocks(kernel, module, *args, **kwargs)
        with _disable_current_modes():
            query, *others = map(_widened, args)
            output, *rest = in_blocks(
                kernel,
                module,
                twin.as_in_float32(query),
                *others,
                **{k: _widened(v) for k, v in kwargs.items()},
            )
        return output.to(args[0].dtype), *rest


def _widened(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    return torch.where(value == torch.finfo(value.dtype).min, torch.finfo(torch.float32).min, value.float())


def _are_whole(values: np.ndarray) -> bool:
    return bool(values.any() and (values == np.rint(values)).all())
