"""Which rows a pass records in full."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from bisect_hooks.core.names import BY_POSITION, CACHES
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Request, Watch

VALUE_BUDGET = 35_000_000  # recorded in full for a prompt: 128 rows of a 135M model, some 0.4 s to replay
FEWEST_ROWS, MOST_ROWS = 64, 2048
ENDS = 8  # rows at each end of a long prompt
SPREAD = 16  # rows in between


def borders(description: Description) -> dict[str, int]:
    """By kind: the first position at which the model or the engine starts to behave in another way."""
    found, spec = {}, description.spec
    for layer in spec.layers if spec else ():
        if layer.window:
            found["window"] = layer.window
        if layer.rope and layer.rope.kind in ("dynamic", "longrope"):
            found["original_context"] = layer.rope.original_context
    return found | {kind: position for kind, position in description.borders.items() if position > 0}


def values_per_row(spec: Spec) -> int:
    per_layer = 6 * spec.hidden + 3 * spec.mlp_width + spec.head_dim * (3 * spec.heads + 3 * spec.kv_heads)
    return per_layer * len(spec.layers)


def default_rows(description: Description, lengths: Iterable[int]) -> set[int] | None:
    """None when the prompts are short enough to record whole."""
    spec, lengths = description.spec, set(lengths)
    affordable = VALUE_BUDGET // max(values_per_row(spec), 1) if spec else 0
    longest = max(lengths)
    if longest <= min(max(affordable, FEWEST_ROWS), MOST_ROWS):
        return None
    rows = set(range(ENDS)) | set(np.linspace(ENDS, longest - ENDS, SPREAD + 2, dtype=int)[1:-1].tolist())
    for length in lengths:
        rows |= set(range(length - ENDS, length))
    for border in borders(description).values():
        rows |= set(range(border - 2, border + 2))
    return {row for row in rows if 0 <= row < longest}


def choose(
    description: Description,
    requests: Sequence[Request],
    asked: str | Sequence[int],
    also: Iterable[int] = (),
) -> Watch:
    """It depends on one side alone, so that a change to B never makes A run again."""
    spec = description.spec
    rotary = spec is None or bool(spec.unsupported) or any(layer.rope for layer in spec.layers)
    whole: tuple[str, ...] = ("k_rope" if rotary else "k", "v")
    if description.every_module:
        whole = tuple(f"{cache}:input" for cache in BY_POSITION)
    # A layer of which nothing is known may look at every row of its input. With a file, the reference judges.
    if (spec and spec.unsupported) or any(any(request.media) for request in requests):
        whole += ("embed", "out")
    rows = default_rows(description, (len(prompt) for request in requests for prompt in request.sequences))
    if rows is None or asked == "all" or description.gives != "text":
        return Watch(whole=whole, tiles=None if asked == "all" else ())
    rows |= {*also, *(() if isinstance(asked, str) else asked)}
    return Watch(positions=tuple(sorted(rows)), whole=whole, sketch=("out",))


def lacks_context(trace: Trace) -> bool:
    """It has chosen rows of the layers, but not the keys and values that they attend to: none can be replayed."""
    kept = trace.manifest.watch
    tensors = {tensor for layer, tensor in trace.names() if layer is not None}
    has_context = all(cache in tensors or written in tensors for cache, written in zip(CACHES, kept.whole))
    return kept.positions is not None and "out" not in kept.whole and bool(tensors) and not has_context
