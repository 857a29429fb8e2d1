"""The right numbers in the wrong places: heads, halves or axes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.causes.attention import Attention
from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.names import BY_HEAD

_ADVICE = "Check the reshapes and transposes around this tensor, and the order of its shards."


def layouts(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    rows, subject = sample.rows, f"{sample.who}'s {sample.rows.tensor}"
    count, width = rows.expected.shape

    def moved(how: str, values: np.ndarray, freedom: int = 0) -> Hypothesis:
        return Hypothesis("layout", f"{subject} has {how}", _ADVICE, values.reshape(count, width), freedom)

    size = context.spec.head_dim if context.spec and rows.tensor in BY_HEAD else width
    size = width if width % size else size
    heads, part = rows.expected.reshape(count, -1, size), "each head" if size < width else "each row"
    if size % 2 == 0:
        halves, pairs = heads.reshape(count, -1, 2, size // 2), heads.reshape(count, -1, size // 2, 2)
        yield moved(f"the halves of {part} swapped", halves[:, :, ::-1])
        yield moved(f"the halves of {part} interleaved", halves.swapaxes(2, 3))
        yield moved(f"the even channels of {part} before the odd ones", pairs.swapaxes(2, 3))
        yield moved("neighbouring channels swapped", pairs[..., ::-1])
    for shift in (1, -1):
        yield moved(f"its channels moved by {shift:+}", np.roll(rows.expected, shift, axis=1))
    if size == width:
        return
    for values in (heads.swapaxes(1, 2), rows.expected.reshape(count, size, -1).swapaxes(1, 2)):
        yield moved("its head and channel axes swapped", values)
    due, actual = (x[sample.failing].reshape(-1, width // size, size) for x in (rows.expected, rows.actual))
    matches = 2 * np.einsum("rac,rbc->ab", actual, due) - np.square(due).sum((0, 2))
    sources = np.argmax(matches, axis=1)
    wrong = np.flatnonzero(sources != np.arange(len(sources)))
    if len(wrong):
        how = f"{len(wrong)} of {len(sources)} heads out of place: head {wrong[0]} holds head {sources[wrong[0]]}"
        yield moved(how, heads[:, sources], 2)
    values = context.compared.expected.copy()
    for step in np.unique(rows.steps):
        some = context.compared.steps == step
        values[some] = values[some].reshape(-1, width // size, size).swapaxes(0, 1).reshape(-1, width)
    yield moved("its head and position axes swapped", values[sample.index])


def head_mappings(sample: Sample, attention: Attention) -> Iterator[Hypothesis]:
    """Each query head against every KV head."""
    spec, shape = attention.spec, attention.q.shape
    if spec.kv_heads == 1:
        return
    own, actual = np.arange(spec.heads) // (spec.heads // spec.kv_heads), sample.rows.actual.reshape(shape)
    outputs: dict[str, list[np.ndarray]] = {"keys and values": [], "keys": [], "values": []}
    for shift in range(spec.kv_heads):
        scores = attention.capped(attention.multiply(attention.q, shift) * spec.attn_scale)
        outputs["keys and values"].append(attention.output(scores, shift=shift))
        outputs["keys"].append(attention.output(scores))
        outputs["values"].append(attention.output(shift=shift))
    for what, found in outputs.items():
        tried = np.reshape(found, (-1, *shape))  # [shift, row, head, channel]
        shifts = np.argmin(np.square(tried - actual)[:, sample.failing].sum((1, 3)), axis=0)
        used, wrong = (own + shifts) % spec.kv_heads, np.flatnonzero(shifts)
        if len(wrong):
            tiled = np.array_equal(used, np.arange(spec.heads) % spec.kv_heads)
            claim = (
                f"{len(wrong)} of {sample.who}'s {spec.heads} heads read the wrong {what}: head {wrong[0]} reads "
                f"KV head {used[wrong[0]]}, not {own[wrong[0]]}"
            )
            if tiled:
                claim += ", as when KV heads are tiled instead of repeated"
            values = tried[shifts, :, np.arange(spec.heads)].swapaxes(0, 1).reshape(shape[0], -1)
            yield Hypothesis("layout", claim, "Check how KV heads are shared out to query heads.", values, 1)
