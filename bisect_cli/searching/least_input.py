"""The least input that still gives a case's fault, found by trials."""

from __future__ import annotations

from dataclasses import replace

from bisect_cli.case.types import DEFAULT_STEPS, Case
from bisect_cli.recording.requests import DEFAULT_PROMPT
from bisect_cli.report.text import listed
from bisect_cli.searching import sentences
from bisect_cli.searching.inputs import Input, shrink
from bisect_cli.searching.results import Result
from bisect_cli.searching.trials import Trials


def least_input(case: Case, trials: Trials, quoting: bool = True) -> tuple[Case, list[str]]:
    """`trials` has run the case. Also gives the sentences that say what became of it.

    With `quoting`, they quote what the sides said at first.
    """
    report = trials.report(case)
    whole = Input(case.prompts or (DEFAULT_PROMPT,), case.options.steps or DEFAULT_STEPS)
    ids = [request.token_ids for request in report.requests]
    fault = trials.fault_in(report)
    if case.a.trace or fault is None or len(ids) != len(whole.prompts):
        return case, []  # a trace fixes the input, and a mean KL has no place to keep to
    lengths = {repr(prompt): len(tokens) for prompt, tokens in zip(whole.prompts, ids)}

    def given(part: Input) -> Case:
        smaller = replace(case, prompts=part.prompts, options=replace(case.options, steps=part.steps))
        return case if part == whole else smaller

    def amount(part: Input) -> str:
        return sentences.amount(
            [len(p.token_ids or ()) or lengths[repr(p)] for p in part.prompts], part.steps
        )

    def ask(part: Input) -> Result:
        cut = [f"{p.token_ids[0]}..{p.token_ids[-1]}" for p in part.prompts if p.token_ids]
        ends = f" (ids {listed(cut, 3)})" if cut else ""
        return trials.ask(given(part), {"input": amount(part) + ends})

    least = shrink(whole, ids, fault, ask)
    if least == whole:
        return case, []
    said = f"The input shrinks to {amount(least)}, from {amount(whole)}."
    symptom = sentences.symptom(trials.sought or report) if quoting else []
    return given(least), [said, *symptom]
