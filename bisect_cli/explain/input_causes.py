"""Why two processors differ, tested by running one of them again with other settings."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_cli.case.types import Prompt
from bisect_cli.errors import NoVerdict
from bisect_cli.judge.inputs import ANOTHER_LIBRARY, EXACT, coarse, distance
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.results import Cause
from bisect_cli.recording.inputs import processed
from bisect_cli.recording.sources import Source
from bisect_hooks.core.processed import FED_RATE, Processed

MOST_SETTINGS = 16  # that are tried one by one
_FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")  # by Pillow's numbers
_RATES = (8_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_NEARLY = 0.25  # of the error may remain after a change of rate, as resamplers' filters differ
# Times the distance between two filters: one that does not align its pixels is this far off.
_OVER_FILTERS = 2
# What a setting is about, by the words in its name. The first that fits counts.
_KINDS = {
    "sample_rate": "sampling_rate",
    "placeholders": "seq_len|seq_length|token",
    "tiles": "split|tile|patches|crops|pan_and_scan|grid|thumbnail",
    "normalization": "mean|std|normali[sz]e|rescale",
    "channels": "rgb|channel",
    "resize": r"^image\..*(size|resample|crop|pixels|pad)",
}


@dataclass(frozen=True)
class Maker:
    """One side's processor, on one prompt."""

    name: str
    source: Source
    line: Line
    prompt: Prompt

    @functools.cached_property
    def own(self) -> Processed:
        return processed(self.source, self.line, self.prompt, whole=True) or Processed(())

    def error_with(self, changes: Mapping[str, Any], target: Processed, key: str | None) -> float:
        """How far it then is from `target`: in an array, or with no `key` in the ids."""
        try:
            made = processed(self.source, self.line, self.prompt, whole=True, changes=changes)
        except NoVerdict as error:
            if not error.refused:
                raise
            made = None
        if made is None or (key and key not in made.arrays):
            return float("inf")
        return distance(target.arrays[key], made.arrays[key]) if key else float(made.ids != target.ids)


def causes_by_settings(a: Maker, b: Maker, key: str | None) -> list[Cause]:
    """The fewest of A's settings with which B makes what A does."""
    mine, theirs = b.own.settings, a.own.settings
    needed = {name: value for name, value in theirs.items() if mine.get(name, value) != value}
    if not needed or b.error_with(needed, a.own, key) > EXACT:
        return []
    for name in list(needed)[:MOST_SETTINGS]:
        rest = {other: value for other, value in needed.items() if other != name}
        if rest and b.error_with(rest, a.own, key) <= EXACT:
            needed = rest
    by_kind: dict[str, list[str]] = {}
    for name in needed:
        by_kind.setdefault(_kind(name), []).append(name)
    causes = []
    for kind, names in by_kind.items():
        values = "; ".join(
            f"{_short(name)} is {_shown(name, theirs[name])} on A and {_shown(name, mine[name])} on B"
            for name in names
        )
        which = "A's value" if len(needed) == 1 else "A's values of all these settings"
        causes.append(
            Cause(
                kind=kind,
                evidence=f"The processor's {values}. With {which}, B makes A's {key or 'tokens'}.",
                advice="Give B the processor's config that A has.",
            )
        )
    return causes


def causes_by_trial(a: Maker, b: Maker, key: str) -> list[Cause]:
    """For a difference that no setting shows: the one change with which a live side makes what the other does."""
    tried, target = (a, b) if a.source.live else (b, a)
    before = distance(target.own.arrays[key], tried.own.arrays[key])
    best: tuple[float, str, Any] | None = None
    for name, value in _trials(tried.own.settings):
        error = tried.error_with({name: value}, target.own, key)
        nearly = name == FED_RATE and error < _NEARLY * min(before, 1.0)
        if (error <= EXACT or nearly) and (best is None or error < best[0]):
            best = error, name, value
        if error <= EXACT:
            break
    if best is None:
        return []
    error, name, value = best
    theirs = f"{target.name}'s {key}" + ("" if error <= EXACT else f", to within {error:.2g}")
    if name == FED_RATE:
        rate = tried.own.settings["audio.sampling_rate"]
        evidence = f"Given the sound at {value:,} Hz for {rate:,}, {tried.name}'s processor makes {theirs}."
        return [Cause(kind="sample_rate", evidence=evidence, advice=f"Resample the sound to {rate:,} Hz.")]
    own = _shown(name, tried.own.settings[name])
    evidence = f"With {_short(name)} {_shown(name, value)} in place of {own}, {tried.name}'s processor makes {theirs}."
    return [Cause(kind=_kind(name), evidence=evidence, advice=f"Give both processors one {_short(name)}.")]


def is_resampling(a: Maker, b: Maker, key: str) -> bool:
    """Whether the sides' pixels are about as near as those that the other side's processor makes with two filters."""
    if not (a.source.description.own_resampling or b.source.description.own_resampling):
        return False
    tried, target = (b, a) if a.source.description.own_resampling else (a, b)
    if not tried.source.live or "image.resample" not in tried.own.settings:
        return False
    other = int(not tried.own.settings["image.resample"])  # the nearest pixel, unless that is its own
    made = processed(tried.source, tried.line, tried.prompt, whole=True, changes={"image.resample": other})
    if made is None:
        return False
    own, theirs, filtered = (np.squeeze(each.arrays[key]) for each in (tried.own, target.own, made))
    return own.shape == theirs.shape and all(
        distance(view(own), view(theirs))
        <= ANOTHER_LIBRARY + _OVER_FILTERS * distance(view(own), view(filtered))
        for view in (np.asarray, coarse)
    )


def _trials(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if "image.resample" in settings:
        yield from (("image.resample", n) for n in range(len(_FILTERS)) if n != settings["image.resample"])
    yield from [(name, not on) for name, on in settings.items() if isinstance(on, bool)][:MOST_SETTINGS]
    if "audio.sampling_rate" in settings:
        yield from ((FED_RATE, rate) for rate in _RATES if rate != settings["audio.sampling_rate"])


def _kind(name: str) -> str:
    return next((kind for kind, words in _KINDS.items() if re.search(words, name)), "config")


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _shown(name: str, value: Any) -> str:
    if name == "image.resample" and value in range(len(_FILTERS)):
        return f"{value} ({_FILTERS[value]})"
    return json.dumps(value)[:120]
