"""An input that only one side's processor makes, such as the token types of an image.

The referee replays each side on its own inputs, and so finds no fault in either. Yet the sides do not agree if
such an input moves their logits apart.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bisect_cli.case.types import Options
from bisect_cli.explain.encoder_outputs import allowed_between
from bisect_cli.explain.inputs import Inputs
from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.verdict import Gap
from bisect_cli.recording.inputs import processed
from bisect_cli.recording.passes import Passes
from bisect_hooks.core.names import matches


def with_lone_inputs(outcome: Outcome, inputs: Inputs) -> Outcome:
    if outcome.faults or not inputs.lone:
        return outcome
    allowed = allowed_between(outcome.traces.a, outcome.traces.b)
    for number, keys in inputs.lone.items():
        answer = outcome.survey.answers.get(number)
        if answer is None or answer.distance <= allowed:
            continue
        if key := _first_that_counts(outcome.passes, number, keys, outcome.case.options):
            decision = replace(outcome.decision, gap=Gap("inputs", tensor=key), rounding=None)
            if decision.verdict == "agree":
                decision = replace(decision, verdict="inconclusive")
            return replace(outcome, decision=decision)
    return outcome


def _first_that_counts(passes: Passes, number: int, keys: set[str], options: Options) -> str | None:
    """An array of one value throughout, such as a mask of ones, is what a model assumes without it."""
    judged = [key for key in sorted(keys) if not matches(options.ignore, None, key)]
    arrays: dict[str, np.ndarray] = {}
    for source in (passes.a, passes.b):
        if made := processed(source, passes.all.lines[number], passes.prompts[number], whole=True):
            arrays |= made.arrays
    return next((key for key in judged if np.unique(arrays[key]).size > 1), None)
