"""The smallest fault that is placed, in a tiny Llama. int8 has bfloat16 activations, and int4 float32 ones."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.accuracy import ladders, subjects
from benchmarks.accuracy.context import FORMATS, Context
from benchmarks.accuracy.injection import Injection
from benchmarks.accuracy.trial import Trial

# Where to start, by the activations' format: far enough up to be caught, and no further.
LARGEST = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 1e-1}
RUNGS = 6
KINDS = {"norm gain": ("attn_norm", "gain"), "attention scale": ("attn", "scale"), "one row": ("up", "noise")}

table = ladders.table


def trials(context: Context) -> Iterator[Trial]:
    subject, layer = subjects.tiny(context, "llama"), context.random("smallest").randrange(4)
    for format in FORMATS:
        largest = LARGEST[{"int8": "bfloat16", "int4": "float32"}.get(format, format)]
        for kind, (tensor, key) in KINDS.items():
            for size in ladders.sizes(largest, RUNGS):
                change = {key: size if key == "noise" else 1 + size}
                rows = range(9, 10) if key == "noise" else range(subject.length)
                injection = Injection(layer, (tensor,), change, ("norm", "scale"), rows, size)
                yield ladders.rung(subject.trial(kind, [injection], format))
