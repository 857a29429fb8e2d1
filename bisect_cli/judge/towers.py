"""The points of towers: which of those that fail are faults of their own, and on which side."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bisect_cli.judge.faults import Fault, FaultContext, finding
from bisect_cli.judge.results import Blame, Cause, Finding, Letter, Method
from bisect_cli.judge.rows import Compared, Table, pair
from bisect_hooks.core.distance import FLOOR, median
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.measured import Reproduction, TowerPoint
from bisect_hooks.core.names import TOWER, matches
from bisect_hooks.core.types import Rows

OTHER_TILES = 5  # times the largest drift of the tiles that were judged: a tile past this is worth a look
_NUMBERED = re.compile(r"(.+?)\.(\d+)(?:\.(.+))?")


@dataclass(frozen=True)
class Measurement:
    """One side's point beside the reference's."""

    point: TowerPoint
    positions: np.ndarray  # [row]
    errors: np.ndarray  # [row]; NaN where the reference had nothing to go on from
    allowances: np.ndarray  # [row]
    compared: Compared | None = None  # of a point that fails, with its values
    reproductions: Sequence[Reproduction] = ()


@dataclass
class TowerEvidence:
    faults: list[Fault] = field(default_factory=list)
    shared: list[Fault] = field(default_factory=list)  # off from the referee, but alike on both sides
    compared: dict[str, TowerPoint] = field(default_factory=dict)  # B's points that were held to an allowance
    weights: int = 0
    sampled: bool = False  # of some points, only some rows were judged
    other_tiles: bool = False  # some tiles were only compared between the sides
    suspect_tiles: set[int] = field(default_factory=set)
    spans: dict[Letter, tuple[str, ...]] = field(default_factory=dict)  # towers judged only by what they make
    unjudged: bool = False  # a side ran towers of which nothing could be compared
    ignored: set[str] = field(default_factory=set)  # the patterns of --ignore that fit something in them

    def add(self, other: TowerEvidence) -> None:
        """What was found in further requests."""
        self.faults, self.shared = merged(self.faults + other.faults), merged(self.shared + other.shared)
        self.compared |= other.compared
        self.weights = max(self.weights, other.weights)
        self.sampled |= other.sampled
        self.other_tiles |= other.other_tiles
        self.suspect_tiles |= other.suspect_tiles
        self.spans |= other.spans
        self.unjudged |= other.unjudged
        self.ignored |= other.ignored


def side_by_side(name: str, a: Rows | None, b: Rows | None) -> Compared | None:
    if a is None or b is None:
        return None
    tables = (Table(0 * rows.positions, rows.positions, rows.values, rows.format) for rows in (a, b))
    return pair(None, name, *tables)


def own_failures(
    measurements: Sequence[Measurement], wrong_weights: Collection[str]
) -> Iterator[Measurement]:
    """The first of each module. `wrong_weights` are the modules that own one, which accounts for what they make."""
    done: set[str] = set()
    spoilt: set[str | None] = set()  # units in which the reference went on from its own values in some rows
    for measured in measurements:
        point = measured.point
        if measured.compared is None or point.module in done or point.unit in spoilt:
            continue
        done.add(point.module)
        if point.sampled and point.unit:
            spoilt.add(point.unit)
        if point.module not in wrong_weights and not _reads_wrong_weight(point, measurements, wrong_weights):
            yield measured
        if np.isinf(measured.errors).any():
            return  # what is not finite spreads to every row


def _reads_wrong_weight(
    point: TowerPoint, measurements: Sequence[Measurement], owners: Collection[str]
) -> bool:
    """A module that shows no point of its own is judged within the next one round it."""
    unseen = set(owners) - {measured.point.module for measured in measurements}
    return any(f"{owner}.".startswith(f"{point.module}." if point.module else "") for owner in unseen)


def blame(
    failures: Mapping[Letter, Sequence[Measurement]], alike: Collection[str]
) -> Iterator[tuple[Measurement, Blame | None]]:
    """None for a point at which both sides make the same error. `alike` are the points at which they are level."""
    in_a = {measured.point.name: measured for measured in failures["a"]}
    for measured in failures["b"]:
        if in_a.pop(measured.point.name, None) is None:
            yield measured, "b"
        else:
            yield measured, None if measured.point.name in alike else "both"
    for measured in in_a.values():
        yield measured, None if measured.point.name in alike else "a"


def tower_fault(
    measured: Measurement, request: int, side: Blame | None, rank: float, method: Method = "replay"
) -> Fault:
    assert measured.compared is not None
    point = measured.point
    tower, tensor = place_of_point(point)
    compared = replace(measured.compared, layer=point.layer, tensor=tensor)
    found = finding(compared, request, method, side, None)
    found = found.model_copy(update={"module": point.module or None, "tower": tower})
    context = FaultContext(compared, len(compared.positions), reproductions=measured.reproductions)
    return Fault(found, context if method == "replay" else None, rank, in_tower=True)


def place_of_point(point: TowerPoint) -> tuple[str, str]:
    """The path of its stack of layers (empty outside one), and its name within its layer."""
    name = point.name.removeprefix(TOWER)
    path, colon, rest = name.partition(":")
    match = _NUMBERED.fullmatch(path)
    if point.layer is None or match is None:
        return "", name
    if point.unit and point.unit.endswith(f".{point.layer}") and f"{path}.".startswith(f"{point.unit}."):
        return point.unit.rpartition(".")[0], (path[len(point.unit) + 1 :] or "out") + colon + rest
    return match[1], (match[3] or "out") + colon + rest


def is_named(patterns: Iterable[str], point: TowerPoint) -> bool:
    """Whether a pattern of --ignore or --require fits the point's name within its layer, or its module's path."""
    names = place_of_point(point)[1], point.module
    return any(matches([pattern], point.layer, name) for pattern in patterns for name in names)


def point_by_its_name(name: str, module: str | None) -> TowerPoint:
    """Where no referee says which layer it is in."""
    path = name.removeprefix(TOWER).partition(":")[0]
    match = _NUMBERED.fullmatch(path)
    layer, unit = (int(match[2]), f"{match[1]}.{match[2]}") if match else (None, None)
    return TowerPoint(0, 0, name, path if module is None else module, layer, unit, False)


def merged(faults: Sequence[Fault]) -> list[Fault]:
    """One tensor that fails in many layers or requests is one fault, at its earliest place."""
    groups: dict[tuple[object, ...], list[Fault]] = {}
    for fault in sorted(faults, key=lambda fault: fault.order):
        found = fault.finding
        groups.setdefault((found.stage, found.tower, found.tensor, found.side == "a"), []).append(fault)
    kept = []
    for first, *others in groups.values():
        findings = [fault.finding for fault in (first, *others)]
        layers = {layer for found in findings for layer in (found.layer, *found.layers)}
        update = {"layers": sorted(layer for layer in layers if layer is not None)}
        kept.append(replace(first, finding=first.finding.model_copy(update=update)))
    return kept


def suspect_tile(drift: Compared, judged: np.ndarray, format: str) -> int | None:
    """The tile in which the sides part most, if that is far more than in the `judged` rows, which are whole tiles."""
    is_judged = np.isin(drift.positions, judged)
    rows_in_a_tile = int(np.argmin(is_judged))
    if not rows_in_a_tile or len(is_judged) % rows_in_a_tile:
        return None
    errors = np.nan_to_num(drift.errors, nan=0.0).reshape(-1, rows_in_a_tile)
    known = is_judged.reshape(errors.shape).all(1)
    worst, usual = errors.max(1), np.array([median(tile) for tile in errors])
    floor = max(FLOOR, roundoff(format))
    excess = np.maximum(worst / (worst[known].max() + floor), usual / (usual[known].max() + floor))
    return int(excess.argmax()) if excess.max() > OTHER_TILES else None


def changed_cross_cache(
    module: str, row: np.ndarray, request: int, side: Letter, start: int
) -> Finding | None:
    """`row` is as `core.towers.CROSS_CACHE` has it, and `start` the length of the decoder's prompt."""
    if len(row) != 6 or not np.isfinite(row[:5]).all():
        return None
    step, layer, of_values, written, held = (int(number) for number in row[:5])
    what = f"the encoder's {'values' if of_values else 'keys'}"
    change = f"holds {what} for {held:,} of the {written:,} positions that it was given"
    if held == written:
        change = f"no longer holds {what} as it was given them"
    cause = Cause(
        kind="cache",
        evidence=f"{side.upper()}'s cache of the cross-attention {change}.",
        advice="Check the class and the length of the cross-attention's cache, and what else writes to it.",
    )
    return Finding(
        stage="decode",
        request=request,
        step=step,
        layer=layer,
        tensor="v_cache" if of_values else "k_cache",
        position=start - 1 + step,
        side=side,
        error=float(row[5]) if held == written else 1 - held / max(written, 1),
        threshold=0.0,
        method="exact",
        module=module,
        causes=[cause],
    )
