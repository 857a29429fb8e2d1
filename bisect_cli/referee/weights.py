"""The weights stage, a layer at a time. Values leave a worker only where its fingerprints show a difference."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from bisect_cli.errors import refused
from bisect_cli.judge.folds import refolded
from bisect_cli.judge.groups import compare_groups
from bisect_cli.judge.replayed import SideWeights
from bisect_cli.judge.results import Letter
from bisect_cli.judge.vocabulary import TABLES, shared_rows
from bisect_cli.judge.weights import (
    SAME_SKETCH,
    Distance,
    compare_fingerprints,
    compare_weight,
    sketch_distance,
)
from bisect_cli.recording.sources import Source
from bisect_hooks.core.formats import FLOATS, integer_format, round_to, widen
from bisect_hooks.core.names import TOWER
from bisect_hooks.core.sketch import fingerprint, sketch_weight
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import CALIBRATED, Fingerprint, Weight

WIDENED = 1 << 25  # values
WIDENED_ON_DISK = 1 << 16  # where the weights are to stay in their files


def stage_of_weight(layer: int | None, weight: str) -> str:
    if weight.startswith(TOWER):
        return TOWER
    name = weight.split(".")[0]
    return "out" if layer is not None else name if name in ("final_norm", "logits") else "embed"


class TrueWeights:
    """One layer's weights as they should be: their values where they can be had, and their fingerprints."""

    def __init__(
        self,
        layer: int | None,
        values: Mapping[str, Weight],
        known: Mapping[str, Fingerprint],
        sides: Sequence[Mapping[str, Fingerprint]] = (),
        sound: Mapping[Letter, Collection[str]] | None = None,
        on_disk: bool = False,
    ) -> None:
        """`sound` are, by side, the weights that are already known to be right."""
        self._sound = sound or {}
        # Widened once for both sides and every request, unless that would double a great deal of memory.
        most = WIDENED_ON_DISK if on_disk else WIDENED
        self._whole = {
            n: replace(w, values=widen(w.values)) if w.values.size <= most else w for n, w in values.items()
        }
        self.layer, self._prints = layer, dict(known)
        self._prints |= {
            name: fingerprint(weight) for name, weight in self._whole.items() if name not in known
        }
        # By table: the rows that all have, where some are padded further.
        self._rows = {
            name: shared_rows(p[name].shape[0] for p in (self._prints, *sides) if name in p and p[name].shape)
            for name in TABLES
        }
        self.values = self._trimmed(self._whole)

    def examine(
        self, letter: Letter, source: Source, prints: Mapping[str, Fingerprint], spec: Spec | None
    ) -> SideWeights:
        norm_offset = spec.norm_offset if spec else 0.0
        side = SideWeights(
            prints, dict(self.values), unloaded=source.description.unloaded, due=dict(self.values)
        )
        side.distances = dict.fromkeys(self._sound.get(letter, ()), Distance(0.0))
        differing = []
        for name in [name for name in prints if name in self._prints and name not in side.distances]:
            own, truth = prints[name], self.values.get(name)
            error = compare_fingerprints(self._prints[name], own).error
            if error > SAME_SKETCH and not (truth and _is_rounded(self._whole[name], own)):
                differing.append(name)
                continue
            side.distances[name] = Distance(error, allowance=float("inf"))
            if truth:
                values = truth.values if error <= SAME_SKETCH else round_to(truth.values, own.format)
                side.actual[name] = side.used[name] = Weight(values, own.format, own.name, own.input_format)
            if (
                truth and own.quantizer
            ):  # the same in A and B, and so is the way in which its input is rounded
                side.used[name] = replace(truth, input_format=own.input_format)

        fetched = source.weights(self.layer, [name for name in differing if name in self.values])
        side.actual |= self._trimmed(fetched)
        for name in differing:
            if name in side.actual:
                found = self._compare(name, self.values[name], side.actual[name], norm_offset)
            elif self._rows.get(name) and self._prints[name].shape != prints[name].shape:
                # A fingerprint cannot be trimmed, so the tensor that the table makes has to speak for it.
                side.slack[name] = compare_fingerprints(prints[name], prints[name]).allowance
                continue
            else:
                found = compare_fingerprints(self._prints[name], prints[name])
            side.distances[name] = found
            if name in side.actual and not found.failing:
                side.used[name] = side.actual[name]
            elif name in side.used:
                side.used[name] = replace(side.used[name], input_format=prints[name].input_format)
            if name not in side.actual and not found.failing:
                side.slack[name] = found.error
        if any(held.quantizer == CALIBRATED for held in prints.values()):
            self._refold(side, source, spec)
        # A kernel is held to the weight that it was given, even to a wrong one.
        side.used |= {
            name: weight
            for name, weight in fetched.items()
            if weight.quantizer and name in side.due and weight.values.shape == side.due[name].values.shape
        }
        return side

    def _compare(self, name: str, true: Weight, weight: Weight, norm_offset: float) -> Distance:
        if weight.quantizer and (true.format == weight.format or not integer_format(true.format)):
            return compare_groups(self.layer, name, true, weight)
        return compare_weight(self.layer, name, true, weight, norm_offset)

    def _refold(self, side: SideWeights, source: Source, spec: Spec | None) -> None:
        failing = [name for name, found in side.distances.items() if found.failing]
        if failing and not source.live:
            raise refused(
                f"{source.side.trace} is of a checkpoint that may be calibrated, whose weights only their values "
                "can judge. Give the checkpoint itself."
            )
        offset, head_dim = (spec.norm_offset, spec.head_dim) if spec else (0.0, 0)

        def compared(name: str, true: Weight) -> Distance:
            if true is self.values[name]:
                return side.distances[name]
            return self._compare(name, true, side.actual[name], offset)

        def fails(name: str, true: Weight) -> bool:
            return compared(name, true).is_past_calibration

        changed = refolded(self.values, side.actual, fails, offset, head_dim) if failing else {}
        for name, true in changed.items():
            side.distances[name] = compared(name, true)
            side.used[name] = true if side.distances[name].failing else side.actual[name]
        side.due |= changed
        side.refolded = list(changed)

    def _trimmed(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        return {
            name: replace(weight, values=weight.values[:rows]) if (rows := self._rows.get(name)) else weight
            for name, weight in weights.items()
        }


def _is_rounded(truth: Weight, own: Fingerprint) -> bool:
    if own.format not in FLOATS or own.format == truth.format or own.shape != truth.values.shape:
        return False
    return sketch_distance(sketch_weight(truth.values, own.format), own) <= SAME_SKETCH


def differing_names(a: Mapping[str, Fingerprint], b: Mapping[str, Fingerprint]) -> list[str]:
    return [name for name in a if name in b and compare_fingerprints(a[name], b[name]).error > SAME_SKETCH]
