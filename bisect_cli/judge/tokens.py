"""The same prompt, tokenized by both sides."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_cli.judge.results import Cause, Finding
from bisect_hooks.core.types import Tokens


def first_difference(a: Sequence[int], b: Sequence[int]) -> int | None:
    if tuple(a) == tuple(b):
        return None
    return next((index for index, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def token_fault(request: int, a: Tokens, b: Tokens) -> Finding | None:
    position = first_difference(a, b)
    if position is None:
        return None
    advice = "Give both sides one tokenizer with -s tokenizer=PATH, or the same ids with --token-ids."
    cause = Cause(kind="tokenizer", evidence=_evidence(a, b, position), advice=advice)
    return Finding(
        stage="tokens", request=request, tensor="tokens", position=position, method="exact", causes=[cause]
    )


def _evidence(a: Tokens, b: Tokens, position: int) -> str:
    for name, other, longer, shorter in (("B", "A", b, a), ("A", "B", a, b)):
        if longer[1:] == shorter:
            twice = "twice" if longer[:1] == shorter[:1] else f"and {other} does not"
            return f"{name} puts token {longer[0]} at the start {twice}; the rest is the same."
        if longer[: len(shorter)] == shorter:
            return f"{name} adds {list(longer[position : position + 8])} after the {position} tokens that both have."
    starts = list(a[position : position + 4]), list(b[position : position + 4])
    return f"From position {position}, A has {starts[0]} and B has {starts[1]}; {len(a)} and {len(b)} tokens in all."


def probe_fault(
    a: Tokens, b: Tokens, a_pieces: Sequence[str] | None, b_pieces: Sequence[str] | None
) -> Finding | None:
    """The same test on a built-in text. It has no place in the user's prompt, so no position."""
    position = first_difference(a, b)
    if position is None:
        return None
    first, second = (
        list((pieces or ids)[position : position + 4]) for pieces, ids in ((a_pieces, a), (b_pieces, b))
    )
    evidence = (
        "The prompt gives the same ids, but a built-in text with digits, spaces and non-Latin letters does not: "
        f"A cuts it as {first} where B has {second}."
    )
    cause = Cause(
        kind="tokenizer", evidence=evidence, advice="Check B's pre-tokeniser, or pass --ignore tokens."
    )
    return Finding(stage="tokens", tensor="tokens", method="exact", causes=[cause])
