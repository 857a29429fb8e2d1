"""Converters add or drop rows at the end of a vocabulary, so two sides are compared on the tokens that both have."""

from __future__ import annotations

from collections.abc import Iterable

from bisect_hooks.core.trace import Trace

TABLES = ("embed", "logits", "logits.bias")  # the weights with a row for each token
# Gemma 3 4B has 262,208 rows in transformers and 262,144 in MaxText. Padding is to a multiple of a few hundred.
MOST_PADDING = 1024


def shared_rows(sizes: Iterable[int]) -> int | None:
    """The least size. None if all are equal, or further apart than padding explains."""
    ordered = sorted(sizes) or [0]
    least, gap = ordered[0], ordered[-1] - ordered[0]
    return least if 0 < gap <= min(MOST_PADDING, least // 8) else None


def shared_vocabulary(*traces: Trace) -> int | None:
    specs = (trace.manifest.description.spec for trace in traces)
    return shared_rows(spec.vocab for spec in specs if spec)
