"""What the requests that fail have in common, and none that passes has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bisect_cli.judge.recorded import Line
from bisect_hooks.core.types import Tokens

MOST_TOKENS = 3


@dataclass(frozen=True)
class Tried:
    line: Line
    tokens: Tokens  # the prompt, and those that were fed after it
    failed: bool
    position: int | None = None  # of its first wrong row


def in_common(tried: Sequence[Tried], lines: Sequence[Line], pieces: Mapping[int, str]) -> list[str]:
    """Each a phrase that follows "Only those that fail". `lines` are all requests; `pieces` are quoted."""
    failing, passing = [t for t in tried if t.failed], [t for t in tried if not t.failed]
    if len(failing) < 2 or not passing:
        return []  # one request differs from the others in all sorts of ways
    return [
        *_lengths(failing, passing),
        *_company(failing, passing, lines),
        *_tokens(failing, passing, pieces),
    ]


def _lengths(failing: Sequence[Tried], passing: Sequence[Tried]) -> Iterator[str]:
    bad, good = ({len(tried.line.prompt) for tried in group} for group in (failing, passing))
    if min(bad) > max(good):
        yield f"have a prompt of {min(bad):,} tokens or more (the longest that passes has {max(good):,})"
    elif max(bad) < min(good):
        yield f"have a prompt of {max(bad):,} tokens or fewer (the shortest that passes has {min(good):,})"
    elif not any(min(bad) <= length <= max(bad) for length in good):
        span = f"{min(bad):,}" if len(bad) == 1 else f"{min(bad):,} to {max(bad):,}"
        yield f"have a prompt of {span} tokens"


def _company(failing: Sequence[Tried], passing: Sequence[Tried], lines: Sequence[Line]) -> Iterator[str]:
    longest: dict[int, int] = {}
    opening: dict[str | None, int] = {}
    for line in lines:
        longest[line.request] = max(longest.get(line.request, 0), len(line.prompt))
        opening.setdefault(line.series, line.request)
    batched = {line.request for line in lines if line.sequence}

    def traits(line: Line) -> dict[str, bool]:
        return {
            "run in a batch": line.request in batched,
            "run in a batch with a longer prompt, and so are padded": len(line.prompt)
            < longest[line.request],
            "are not the first of their batch": line.sequence > 0,
            f"are in the batch {line.batch}": line.request in batched,
            "follow another request of their series": bool(line.series)
            and opening[line.series] != line.request,
        }

    bad, good = ([traits(tried.line) for tried in group] for group in (failing, passing))
    for trait in bad[0]:
        if all(own.get(trait) for own in bad) and not any(own.get(trait) for own in good):
            yield trait


def _tokens(failing: Sequence[Tried], passing: Sequence[Tried], pieces: Mapping[int, str]) -> Iterator[str]:
    # The last token that is chosen is never run.
    shared = set.intersection(*(set(tried.tokens[:-1]) for tried in failing))
    shared.difference_update(*(tried.tokens[:-1] for tried in passing))
    there = {None if t.position is None else t.tokens[min(t.position, len(t.tokens) - 1)] for t in failing}
    at_fault = shared & there if len(there) == 1 else set()
    names = [f"{token} {pieces.get(token, '')}".strip() for token in sorted(at_fault or shared)[:MOST_TOKENS]]
    if at_fault:
        yield f"hold the token {names[0]}, and first go wrong at it"
    elif names:
        yield f"hold the token{'s' * (len(names) > 1)} {', '.join(names)}"
