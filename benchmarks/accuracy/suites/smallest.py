"""The smallest fault that is placed, in a tiny Llama. Sizes fall in steps of 1, 2, 5 until one is missed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks.accuracy import subjects, tables
from benchmarks.accuracy.context import FORMATS, Context
from benchmarks.accuracy.injection import Injection
from benchmarks.accuracy.trial import Result, Trial, Truth

SIZES = [digit * 10.0**-power for power in range(1, 8) for digit in (5, 2, 1)]
# Where to start, by the activations' format: far enough up to be caught, and no further.
LARGEST = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 1e-1}
RUNGS = 6
KINDS = {"norm gain": ("attn_norm", "gain"), "attention scale": ("attn", "scale"), "one row": ("up", "noise")}


def trials(context: Context) -> Iterator[Trial]:
    subject, layer = subjects.tiny(context, "llama"), context.random("smallest").randrange(4)
    for format in FORMATS:
        largest = LARGEST[{"int8": "bfloat16", "int4": "float32"}.get(format, format)]
        for kind, (tensor, key) in KINDS.items():
            for size in [size for size in SIZES if size < 1.01 * largest][:RUNGS]:
                change = {key: size if key == "noise" else 1 + size}
                rows = range(9, 10) if key == "noise" else range(subject.length)
                injection = Injection(layer, (tensor,), change, ("norm", "scale"), rows, size)
                yield _optional(subject.trial(kind, [injection], format))


def _optional(trial: Trial) -> Trial:
    """The ladder is meant to end in misses."""

    def truth() -> Truth:
        assert callable(trial.truth)
        return replace(trial.truth(), counts=False)

    return replace(trial, truth=truth, baselines=False)


def table(results: Sequence[Result]) -> str:
    by_format = tables.grouped(results, lambda result: result.format)
    rows = [
        [format, *(_smallest([r for r in own if r.kind == kind]) for kind in KINDS)]
        for format, own in by_format.items()
    ]
    note = "int8 runs with bfloat16 activations, and int4 with float32 ones."
    return tables.table(["format", *KINDS], rows) + "\n\n" + note


def _smallest(ladder: Sequence[Result]) -> str:
    caught = next((index for index, result in enumerate(ladder) if not result.right), len(ladder))
    if not caught:
        return f"over {100 * (ladder[0].size or 0):.2g}%" if ladder else "none tried"
    return f"{100 * (ladder[caught - 1].size or 0):.2g}%" + " or less" * (caught == len(ladder))
