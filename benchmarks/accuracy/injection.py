"""Makes an operation of any patchable engine go wrong, through its tap, and measures how wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.accuracy.operations import Operations
from benchmarks.accuracy.trial import Place, Truth
from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.formats import bfloat16_bits, widen
from bisect_hooks.core.names import CACHES
from bisect_hooks.core.tap import HOST, Arrays, Tap
from bisect_hooks.core.types import Description, Request, Rows, Shard, Site, Tokens, Watch, Weight

CLEAR = 3.0  # a fault counts when it exceeds this many times the healthy twin's error at its operation


@dataclass(frozen=True)
class Injection:
    layer: int | None
    tensors: tuple[str, ...]
    change: Mapping[str, Any]  # for `Operations.make`
    causes: tuple[str, ...]
    rows: range = range(1 << 30)
    size: float | None = None
    # By tensor and position, from the first run: the row's length, the healthy error, and the fault's.
    measured: dict[tuple[str, int], tuple[float, float, float]] = field(default_factory=dict)

    def place(self) -> tuple[Place, float]:
        """With the fault's worst row over the healthy engine's worst row, on the same inputs."""
        positions = np.array([position for _, position in self.measured])
        lengths, healthy, faulty = np.array(list(self.measured.values())).T
        scale = np.maximum(lengths, np.median(lengths))
        # An operation that happens to be exact would make any change count.
        excess = faulty / scale / max((healthy / scale).max(), 2.0**-24)
        onset = int(positions[excess > CLEAR].min()) if excess.max() > CLEAR else None
        spoiled = set(positions[faulty > 0].tolist())
        return Place(
            ("prefill", "decode"), self.layer, self.tensors, spoiled, self.causes, onset
        ), excess.max()


def truth(injections: Sequence[Injection]) -> Truth:
    if not all(injection.measured for injection in injections):  # the side never ran
        return Truth(tuple((Place((), i.layer, i.tensors),) for i in injections))
    places, excesses = zip(*(injection.place() for injection in injections))
    return Truth(tuple((place,) for place in places), bool(min(excesses) > CLEAR), float(min(excesses)))


class Injected(Engine):
    """For one request of one sequence. The fault is there whether or not anybody watches."""

    def __init__(self, injections: Sequence[Injection], engine: Engine) -> None:
        self._injections, self._engine = injections, engine

    def describe(self) -> Description:
        return self._engine.describe()

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return self._engine.weights(layer)

    def tokenizer(self) -> Tokenizer | None:
        return self._engine.tokenizer()

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        (request,) = requests
        return self._engine.run(requests, watch, _Faulty(self._engine, self._injections, request, tap))


class _Faulty:
    replaces = True

    def __init__(self, engine: Engine, injections: Sequence[Injection], request: Request, tap: Tap) -> None:
        spec, self._dtype = engine.spec(), engine.describe().dtype
        assert spec is not None
        self._injections, self._tap, self._depth = injections, tap, len(spec.layers)
        self._tokens = np.zeros(len(request.sequences[0]) + request.steps, int)
        self._tokens[: -request.steps], self._forced = request.sequences[0], request.forced
        self._layers = {}
        for layer in {injection.layer for injection in injections}:
            weights = {name: widen(weight.values) for name, weight in engine.weights(layer).items()}
            self._layers[layer] = Operations(spec, layer, self._dtype, weights, {"tokens": self._tokens})

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> Rows | None:
        if site.tensor in CACHES:
            return self._tap(site, positions, values, format, arrays, shard)
        own = host = arrays.take(values, None)
        if site.tensor == "logits":
            chosen = self._forced[0][site.step] if self._forced else widen(host[-1]).argmax()
            self._tokens[positions[-1] + 1] = chosen
        for injection in self._injections:
            if site.layer == injection.layer and site.tensor in injection.tensors:
                host = self._spoil(injection, site.tensor, positions, host)
        self._remember(site.layer, site.tensor, positions, host)
        if site.tensor in ("embed", "out"):
            following = 0 if site.layer is None else site.layer + 1
            self._remember(following if following < self._depth else None, "in", positions, host)
        self._tap(site, positions, host, format, HOST, shard)
        return None if host is own else Rows(site, positions, widen(host))

    def _remember(self, layer: int | None, name: str, positions: np.ndarray, host: np.ndarray) -> None:
        if layer in self._layers:
            blank = np.zeros((len(self._tokens), host.shape[1]))
            self._layers[layer].seen.setdefault(name, blank)[positions] = widen(host)

    def _spoil(
        self, injection: Injection, tensor: str, positions: np.ndarray, host: np.ndarray
    ) -> np.ndarray:
        operations = self._layers[injection.layer]
        operations.positions = positions
        exact, wrong = operations.make(tensor), operations.make(tensor, **injection.change)
        spoiled = np.array([p in injection.rows for p in positions.tolist()]) & (wrong != exact).any(1)
        # The engine's own rounding stays in, as it would in a real faulty kernel.
        wrong = np.where(wrong.any(1, keepdims=True), widen(host) + wrong - exact, 0)
        stored = bfloat16_bits(wrong) if host.dtype == np.uint16 else wrong.astype(host.dtype)
        sizes = exact, widen(host) - exact, (wrong - widen(host)) * spoiled[:, None]
        for position, *lengths in zip(positions.tolist(), *(np.linalg.norm(x, axis=1) for x in sizes)):
            injection.measured.setdefault((tensor, position), tuple(lengths))
        return np.where(spoiled[:, None], stored, host)
