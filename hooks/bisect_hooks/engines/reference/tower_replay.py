"""Takes a side's towers through the reference, which at each point keeps its own value and goes on from the side's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from bisect_hooks.core.distance import FLOOR, median, norms
from bisect_hooks.core.formats import FLOATS, coarsest, roundoff, widen
from bisect_hooks.core.measured import Explanation, Measured, TowerPoint, to_rows, to_tower_rows
from bisect_hooks.core.names import TOWER, is_within
from bisect_hooks.core.tap import HOST, Arrays, read_through_alias
from bisect_hooks.core.towers import tower_site
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Fingerprint, Rows, Shard, Site
from bisect_hooks.engines.reference.call import Call, Reached, Run, Surroundings
from bisect_hooks.engines.reference.causes import explain
from bisect_hooks.engines.reference.causes.culprit import Culprit
from bisect_hooks.engines.reference.points import LEAST_ROUNDINGS, Key, Point
from bisect_hooks.engines.reference.quantized import projection_values, tower_values
from bisect_hooks.engines.reference.side import Given, Stretch
from bisect_hooks.engines.reference.twin import Arithmetic, Twin
from bisect_hooks.engines.reference.weights import StoredWeights
from bisect_hooks.engines.torch.arrays import version_of
from bisect_hooks.engines.torch.layout import Member
from bisect_hooks.engines.torch.state import substituted
from bisect_hooks.engines.torch.towers.structure import Part, Towers
from bisect_hooks.engines.torch.towers.watcher import Batch, TowerWatcher, with_first_tensor

# In u, for the code between a tower's modules, which has no twin. It may pool or normalise.
OUTER_ROUNDINGS = 8
MOST_EXPLAINED = 3  # points whose causes are tested
MOST_KEPT = 32  # failing points whose values are written
_LARGE = 1 << 24  # values of a table, which stays as it is stored


class TowerReplay:
    """Of one sequence: the tap of the reference's own pass, and the wrapper round each unit of its towers."""

    replaces = True

    def __init__(
        self,
        side: Trace,
        request: int,
        sequence: int,
        towers: Towers,
        weights: StoredWeights,
        own: Description,
        dequantised: str | None = None,
    ) -> None:
        """`dequantised` is as `Replaying.weights`."""
        self._side, self._place, self._towers, self._weights = side, (request, sequence), towers, weights
        self._origins, self._description = own.origins, side.manifest.description
        self._arithmetic = Arithmetic.of(self._description)
        self._held = {name.removeprefix(TOWER): held for name, held in side.manifest.weights.items()}
        # A quantised projection of the decoder's is listed under its layer, and is looked up here by its path.
        self._held |= {held.name: held for held in side.manifest.weights.values() if held.quantizer}
        self._dequantised = dequantised
        self.watcher = TowerWatcher(towers, self, Batch(request, first=sequence), own, None)
        self._run: Run | None = None
        self._unit: Part | None = None
        self._given: dict[str, Rows | None] = {}  # for the call under way
        self._failures = 0
        # The tensors since the side's last point, each with its first name. They are held, so that no address recurs.
        self._unrecorded: dict[tuple[int, ...], tuple[str, torch.Tensor]] = {}
        self._makers: dict[str, str] = {}
        self.rows: list[Rows] = []
        self.points: list[TowerPoint] = []
        self.explanations: list[Explanation] = []

    def install(self, stack: ExitStack) -> None:
        self.watcher.install(stack)
        stack.enter_context(self._weights.holding(tower_values(self._dequantised, self._towers.parameters())))
        recorded = set(self._side.points(*self._place))
        projections = [p for p in self._towers.parts if p.reads_encoder and TOWER + p.path in recorded]
        stack.enter_context(self._weights.holding(projection_values(self._dequantised, projections)))
        layers = {p for part in self._towers.parts if part.is_layer for p in part.module.parameters()}
        # A tower's own code may read a child's weight, and never call the child.
        stack.enter_context(self._as_held([p for p in self._towers.parameters().values() if p not in layers]))
        units = {part.module: part for part in reversed(self._towers.parts) if part.unit == part.path}
        for module, unit in units.items():
            call = partial(self._call, unit, partial(type(module)._call_impl, module))
            stack.enter_context(substituted(vars(module), "_call_impl", call))

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> Rows | None:
        key, run = (None, site.tensor), self._run
        rows = None if run and run.silent else self._read(site.tensor)
        if isinstance(values, torch.Tensor) and not (run and (run.silent or run.twin)):
            self._note_maker(site.tensor, values, is_recorded=rows is not None)
        if rows is None or rows.values.shape[1] != values.shape[1]:
            return None
        if not (known := np.isin(rows.positions, positions)).all():
            rows = replace(rows, positions=rows.positions[known], values=rows.values[known])
        if not len(rows.positions):
            return None
        own = widen(arrays.take(values, positions.searchsorted(rows.positions)))
        if run is None:
            self._write(self._point(key, rows, own), len(positions))
        elif run.twin is None:
            run.points[key], run.modules[key] = self._point(key, rows, own), self._module_of(key)
            run.offered[key] = len(positions)
            if key == run.until:
                raise Reached
        else:
            run.keep_twins(key, own)
        return rows

    def _note_maker(self, name: str, values: torch.Tensor, is_recorded: bool) -> None:
        """A side may show a tensor only where it is read. It is still the work of the module that first had it."""
        place = values.data_ptr(), values.numel(), version_of(values)
        first, _ = self._unrecorded.setdefault(place, (name, values))
        if is_recorded:
            self._makers.setdefault(name, first)
            self._unrecorded.clear()

    def _read(self, name: str) -> Rows | None:
        if self._unit is None or name not in self._given:
            self._given[name] = read_through_alias(self._side, tower_site(*self._place, name))
        return self._given[name]

    def _call(self, unit: Part, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._unit is not None:  # a module that units share
            return function(*args, **kwargs)
        self._unit, self._given = unit, {}
        try:
            with (
                self._as_held(list(unit.module.parameters())),
                _without_collectors([unit.module]) as collectors,
            ):
                output = self._on_recorded_tiles(unit, function, args, kwargs)
            for collect in collectors:
                collect(unit.module, args, output)
            return output
        finally:
            self._unit, self._given, self.watcher.tiles = None, {}, None

    def _on_recorded_tiles(self, unit: Part, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A tile that the side left out is not computed. It becomes NaN, of which nothing can be judged."""
        hidden = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
        output = self._read(self.watcher.name_of(unit)) if unit.is_layer else None
        if output is None or hidden is None or hidden.ndim != 3 or self._description.engine != "torch":
            return self._judged(unit, function, args, kwargs, None)
        count, tiles = len(hidden), np.unique(output.positions // hidden.shape[1])
        if (
            len(output.positions) != len(tiles) * hidden.shape[1]
            or tiles[-1] != count - 1
            or len(tiles) == count
        ):
            return self._judged(unit, function, args, kwargs, None)

        def chosen(value: Any) -> Any:
            by_tile = isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == count
            return value[tiles] if by_tile else value

        def filled(tensor: torch.Tensor) -> torch.Tensor:
            whole = tensor.new_full((count, *tensor.shape[1:]), torch.nan)
            whole[tiles] = tensor
            return whole

        args, kwargs = tree_map(chosen, (args, kwargs))
        return with_first_tensor(self._judged(unit, function, args, kwargs, tiles), filled)

    def _judged(
        self, unit: Part, function: Callable[..., Any], args: Any, kwargs: Any, tiles: np.ndarray | None
    ) -> Any:
        watcher, before, running = self.watcher, Counter(self.watcher.calls), list(self.watcher.running)

        def begin(run: Run | None) -> None:
            self._run = run
            if run is not None:
                watcher.calls, watcher.running = Counter(before), list(running)
                watcher.tiles = None if tiles is None else (tiles, len(tiles))

        member = Member(None, unit.path, unit.path, unit.module, unit.caller, None, None)
        call = Call(
            member, function, args, kwargs, Surroundings(begin, self._twin, self._in_side_format, set())
        )
        run = call.run(())
        after = watcher.calls
        with _without_collectors(unit.module.modules()):
            call.measure(run)
            self._explain(call, run, unit)
        watcher.calls, watcher.running = after, running
        for key, point in run.points.items():
            self._write(point, run.offered[key])
        return run.output

    def _explain(self, call: Call, run: Run, unit: Part) -> None:
        """The first failing point, if it is the unit's own work."""
        failing = run.failing()
        if not failing or len(self.explanations) >= MOST_EXPLAINED:
            return
        key = failing[0]
        if is_within(path := run.modules[key], unit.path):
            stretch = Stretch(self._side, *self._place, range(1))
            causes = explain(Culprit(call, run, run.points[key], path, stretch, None, range(0)))
            self.explanations.append(Explanation(*self._place, 0, *key, tuple(causes)))

    def _point(self, key: Key, rows: Rows, expected: np.ndarray) -> Point:
        lengths = norms(expected)
        # After a ReLU most rows may be zeros.
        scale = np.maximum(lengths, max(median(lengths[lengths > 0]), 1e-30))
        inside = self._unit is not None and is_within(self._module_of(key), self._unit.path)
        u = roundoff(coarsest([self._description.dtype, self._description.matmul, rows.format]))
        floor = np.full(len(scale), max(u * (LEAST_ROUNDINGS if inside else OUTER_ROUNDINGS), FLOOR))
        # A twin rounds no table that is looked up.
        if held := self._held.get(f"{self._module_of(key)}.weight"):
            floor = np.maximum(floor, OUTER_ROUNDINGS * roundoff(self._unknown_format([held])))
        given = Given(np.zeros(len(scale), np.int64), rows.positions, rows.values, rows.format)
        return Point(key, given, expected, scale, floor, whole_numbers=False)

    def _module_of(self, key: Key) -> str:
        origin = self._origins.get(self._makers.get(key[1], key[1]))
        return (origin.module or "") if origin else key[1].removeprefix(TOWER)

    def _write(self, point: Point, offered: int) -> None:
        name, given, module = point.key[1], point.given, self._module_of(point.key)
        part, site = self.watcher.parts.get(name), tower_site(*self._place, name)
        within = part is not None and part.unit is not None and is_within(module, part.unit)
        layer, unit = (part.layer, part.unit) if part and within else (None, None)
        sampled = len(given.positions) < offered
        self.points.append(TowerPoint(*self._place, name, module, layer, unit, sampled))
        self.rows.append(to_tower_rows(site, given.positions, point.errors, point.allowances))
        if point.failing.any() and self._failures < MOST_KEPT:
            self._failures += 1
            arrays = (point.expected, given.values, point.scale, point.allowances)
            self.rows.append(to_rows(site, Measured(given.steps, given.positions, *arrays, given.format)))

    def _dtype_of(self, name: str, otherwise: str) -> torch.dtype:
        held = self._held.get(name)
        return getattr(torch, held.format if held and held.format in FLOATS else otherwise, torch.float32)

    def _as_held(self, parameters: list[torch.nn.Parameter]) -> Any:
        """In float32, but rounded as the side holds them."""
        small = [parameter for parameter in parameters if parameter.numel() <= _LARGE]
        return self._weights.rounded(small, lambda name: self._dtype_of(name, "float32"))

    def _unknown_format(self, held: list[Fingerprint]) -> str:
        """That of quantised weights whose values could not be had, as from a recording."""
        return coarsest(each.format for each in held if each.format not in FLOATS and not self._dequantised)

    def _twin(self, seed: int, earlier: Twin | None) -> Twin:
        assert self._unit is not None
        held = [each for name, each in self._held.items() if is_within(name, self._unit.path)]
        arithmetic = replace(
            self._arithmetic,
            inputs=coarsest(["float32", *(each.input_format for each in held if each.input_format)]),
            weights=self._unknown_format(held),
        )
        return Twin(arithmetic, seed, earlier)

    @contextmanager
    def _in_side_format(self, unit: Member) -> Iterator[torch.dtype]:
        arithmetic = self._arithmetic
        dtype, narrow = getattr(torch, arithmetic.dtype), getattr(torch, arithmetic.narrow)
        narrowed = self._weights.narrowed(unit.module, lambda name: self._dtype_of(name, arithmetic.dtype))
        with (
            nullcontext() if dtype is torch.float32 else narrowed,
            torch.autocast("cpu", narrow) if arithmetic.autocast else nullcontext(),
        ):
            yield dtype


@contextmanager
def _without_collectors(modules: Iterable[torch.nn.Module]) -> Iterator[list[Callable[..., Any]]]:
    """transformers collects hidden states by hooks of its own, which must see each layer's output once only."""
    with ExitStack() as stack:
        collectors = []
        for hooks in (module._forward_hooks for module in modules):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("transformers."):
                    collectors.append(hook)
                    stack.enter_context(substituted(hooks, key, lambda *_: None))
        yield collectors
