"""The trusted model made to behave like the server: rounded to its format, or with a known mistake."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bisect_cli.case.types import Side
from bisect_cli.errors import NoVerdict
from bisect_cli.explain.mistakes import Mistake, mistakes
from bisect_cli.judge.logprobs import Limit, distances, listing, typical
from bisect_cli.judge.results import Cause
from bisect_cli.judge.served import Followed
from bisect_cli.progress import Progress
from bisect_cli.recording.served import force, logits_of
from bisect_cli.recording.sources import Source, Sources
from bisect_hooks.core.replies import Rounding
from bisect_hooks.decoder.imitation import UNROUNDED, last_logits

# How far A may be from the decoder, in float32 and in a narrower format, for the decoder to stand in for it.
SAME_MODEL, SAME_MODEL_ROUNDED = 0.02, 0.5
# A mistake must bring the model this many times nearer to the server, or as near as its format's noise lets it,
CLOSER, CLOSER_IN_NOISE = 2.0, 1.25
AHEAD = 1.15  # and this many times nearer than any mistake of another kind, or than a usual size
LEAST_ROWS_IN_NOISE = 8  # on fewer, noise may resemble a mistake
SIZES_TRIED = 12  # in search of a mistake's size

_PATCH = """from bisect_hooks.core.replies import Rounding
from bisect_hooks.engines.server.rounded import round_model


def patch(model):
    return round_model(model, {rounding!r}, {own!r})
"""


@dataclass(frozen=True)
class Tested:
    cause: Cause | None = None
    tried: tuple[str, ...] = ()  # the kinds
    left: float = 0.0  # the distance that the cause does not explain


class Imitation:
    """By the built-in decoder, which needs no loading, where that gives A's logits. Else by A's torch."""

    def __init__(
        self, noun: str, sources: Sources, a: Source, followed: Sequence[Followed], progress: Progress
    ) -> None:
        self._sources, self._a, self._followed, self._progress = sources, a, followed, progress
        self.noun = noun
        self._has_torch = a.live and a.settings["engine"] == "torch"

    def limits(self, rounding: Rounding) -> list[Limit] | None:
        """[request]: from how far the format takes the model from A. None if that cannot be measured."""
        self._progress(f"Rounding the model to {rounding.name}", None)
        logits = self._logits(self._followed, rounding, None)
        if logits is None:
            return None
        spec, limits = self._a.description.spec, []
        for one, rows in zip(self._followed, logits):
            found = distances(one.expected, [listing(*row) for row in zip(rows, one.listed)])
            if not math.isfinite(typical(found)):
                return None
            limits.append(
                Limit(typical(found), found, jumps=bool(spec and any(layer.experts for layer in spec.layers)))
            )
        return limits

    def test_mistakes(self, one: Followed, limit: Limit, onset: int | None) -> Tested:
        """`limit` is the most that rounding may then leave between the server and the model with the mistake."""
        spec = self._a.description.spec
        results: list[tuple[float, Mistake, list[float | None]]] = []  # the nearest first

        def attempt(candidates: Iterable[Mistake]) -> None:
            for mistake in candidates:
                if any(mistake.spec == other.spec for _, other, _ in results) or mistake.spec == spec:
                    continue
                self._progress(f"Trying {mistake.words}", None)
                if (logits := self._logits([one], UNROUNDED, mistake)) is not None:
                    found = distances([listing(*row) for row in zip(logits[0], one.listed)], one.listed)
                    results.append((typical(found), mistake, found))
            results.sort(key=lambda result: result[0])

        before = typical(one.distances)
        attempt(mistakes(spec, len(one.tokens), onset) if spec and math.isfinite(before) else ())
        # The nearest window may be in some layers only.
        if results and results[0][0] > limit.noise:
            attempt(next((mistake.partial for _, mistake, _ in results if mistake.partial), ()))
        # From the nearest mistake, go on to other sizes of it for as long as they come nearer.
        usual, ratio, tried = results[:1], 4.0, 0
        while results and tried < SIZES_TRIED and results[0][0] > limit.noise:
            left, best, _ = results[0]
            if not (best.sized and best.value and left < before):
                break
            ratio = min(ratio, 1.5) if best.kind == "mask" else ratio
            attempt(best.sized(float(f"{best.value * factor:.2g}")) for factor in (ratio, 1 / ratio))
            tried += 2
            if results[0][1] is best:  # neither size came nearer, so look closer by
                ratio = math.sqrt(ratio)
        kinds = tuple(sorted({mistake.kind for _, mistake, _ in results}))
        if not results:
            return Tested()
        left, best, found = results[0]
        if usual[0][1].kind == best.kind and usual[0][0] <= AHEAD * left:
            left, best, found = usual[0]  # an odd size that is hardly nearer has only fitted the noise
        rival = min((other for other, mistake, _ in results if mistake.kind != best.kind), default=math.inf)
        in_noise = left <= 1.2 * limit.noise and len(found) >= LEAST_ROWS_IN_NOISE
        if (
            limit.excess(found)
            or left * (CLOSER_IN_NOISE if in_noise else CLOSER) > before
            or left * AHEAD > rival
        ):
            return Tested(None, kinds)
        evidence = (
            f"The model with {best.words} gives {self.noun}'s log-probabilities to within {left:.2g} nats; "
            f"as it is, it is {before:.2g} off."
        )
        advice = f"Compare {self.noun}'s flags, and the config of the file that it loaded, with the model's config."
        return Tested(Cause(kind=best.kind, evidence=evidence, advice=advice), kinds, left)

    @functools.cached_property
    def _decoder_fits(self) -> bool:
        a, first = self._a, min(self._followed, key=lambda one: len(one.tokens))
        if a.checkpoint is None or (self._has_torch and a.description.device != "cpu"):
            return False
        [rows] = last_logits(a.checkpoint, a.checkpoint.spec, UNROUNDED, [(first.tokens, len(first.listed))])
        apart = typical(distances(first.expected, [listing(*row) for row in zip(rows, first.listed)]))
        return apart <= (SAME_MODEL if a.description.dtype == "float32" else SAME_MODEL_ROUNDED)

    def _logits(
        self, followed: Sequence[Followed], rounding: Rounding, mistake: Mistake | None
    ) -> Sequence[Sequence[np.ndarray]] | None:
        if self._decoder_fits and (checkpoint := self._a.checkpoint):
            sequences = [(one.tokens, len(one.listed)) for one in followed]
            return [
                list(rows)
                for rows in last_logits(
                    checkpoint, mistake.spec if mistake else checkpoint.spec, rounding, sequences
                )
            ]
        if not self._has_torch or (mistake and not mistake.config):
            return None
        settings = dict(self._a.side.settings)
        if mistake:
            settings |= {f"config.{key}": value for key, value in mistake.config.items()}
        else:
            settings["patch"] = f"{self._write_patch(rounding, settings.get('patch'))}:patch"
            settings |= {"dtype": "bfloat16"} if rounding.activations == "bfloat16" else {}
        self._a.runner.stop()  # one copy of the model at a time
        source = self._sources.add(Side("imitation", settings))
        try:
            trace = force(source, followed)
        except NoVerdict:
            return None  # the model has no such key, or cannot run so
        finally:
            source.runner.stop()
        return [logits_of(trace, index, 0) for index in range(len(followed))]

    def _write_patch(self, rounding: Rounding, own: str | None) -> Path:
        path = self._sources.pool.scratch() / "rounding.py"
        path.write_text(_PATCH.format(rounding=rounding, own=own), encoding="utf-8")
        return path
