"""Shrinks the requests, their prompts and the steps. The culprit's place is a guess that mostly saves the search."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bisect_cli.case.types import Prompt
from bisect_cli.judge.results import Finding
from bisect_cli.searching.lines import Line, numbers
from bisect_cli.searching.results import SAME, Result
from bisect_cli.searching.subsets import smallest_set


@dataclass(frozen=True)
class Input:
    prompts: tuple[Prompt, ...]
    steps: int


def shrink(
    whole: Input, ids: Sequence[Sequence[int]], culprit: Finding, ask: Callable[[Input], Result]
) -> Input:
    """`whole` gives the fault, and `ids` are its prompts' tokens. `ask` should remember its answers."""
    own, cuttable = culprit.request, culprit.stage != "tokens"  # as ids, a text is no longer tokenized
    spans = {number: range(len(tokens)) for number, tokens in enumerate(ids)}
    steps = whole.steps

    def built(spans: dict[int, range], steps: int) -> Input:
        prompts = [_part(whole.prompts[number], ids[number], spans[number]) for number in sorted(spans)]
        return Input(tuple(prompts), steps)

    length = (culprit.position or 0) + 1 if culprit.stage == "prefill" else 1
    guess = {own: spans[own][:length] if cuttable else spans[own]}
    if ask(built(guess, culprit.step + 1)) == SAME:
        spans, steps = guess, culprit.step + 1
    else:
        if ask(built(spans, culprit.step + 1)) == SAME:
            steps = culprit.step + 1
        else:  # an earlier request may have to run for longer
            steps = _least(steps, lambda count: ask(built(spans, count)))
        others = smallest_set(
            [number for number in spans if number != own],
            lambda some: ask(built({number: spans[number] for number in (*some, own)}, steps)) == SAME,
        )
        spans = {number: spans[number] for number in (*others, own)}

    def cut(number: int, part: Callable[[range, int], range]) -> None:
        span = spans[number]
        count = _least(len(span), lambda count: ask(built({**spans, number: part(span, count)}, steps)))
        spans[number] = part(span, count)

    for number in [n for n in spans if cuttable and not whole.prompts[n].needs_processor]:
        cut(number, lambda span, count: span[:count])
        cut(number, lambda span, count: span[-count:])
    return built(spans, steps)


def _least(count: int, ask: Callable[[int], Result]) -> int:
    if count == 1 or ask(count - 1) != SAME:
        return count
    return Line(numbers(0, count - 1), ask).narrow(0, count - 1, near_first=True).bad


def _part(prompt: Prompt, ids: Sequence[int], span: range) -> Prompt:
    if len(span) == len(ids):
        return prompt
    return prompt.as_ids(ids[span.start : span.stop])
