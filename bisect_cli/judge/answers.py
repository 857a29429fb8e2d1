"""What is kept of one request's outputs once its logits are gone, so that a thousand requests take little room."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.outputs import kl, logprob_fault, parting
from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.results import Finding, Parting
from bisect_cli.judge.rows import pair
from bisect_cli.judge.sampling import has_unjudged_choice, sampling_fault, text_fault
from bisect_cli.judge.stray_logit import Stray, first_stray
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.names import matches
from bisect_hooks.core.types import Output, Tokens


@dataclass(frozen=True)
class Answer:
    """Both sides on the same tokens."""

    a: Output
    b: Output
    fed: Tokens  # [step]
    kl: dict[int, float]  # by step
    parting: Parting | None
    distance: float  # between the logits, at the worst step
    stray: Stray | None  # a logit of B's that is far from A's
    fault: Finding | None  # in the log-probabilities, or in what comes after the logits
    unjudged_choice: bool


def answer_of(sides: Pair, ignore: Sequence[str], cache_free: bool) -> Answer:
    a, b, line, steps = sides.a.choices, sides.b.choices, sides.b.line, sides.b.steps
    tables = sides.a.table(None, "logits"), sides.b.table(None, "logits")
    rows = pair(None, "logits", tables[0], tables[1]) if tables[0] and tables[1] else None
    sampled = not matches(ignore, None, "sampling")
    if a.logits and b.logits:
        fault = sampling_fault(sides, cache_free) if sampled else None
    else:
        fault = logprob_fault(line.number, len(line.prompt), a, b, steps)
    if fault is None and sampled and not matches(ignore, None, "tokens"):
        fault = text_fault(sides)
    return Answer(
        a=a.output,
        b=b.output,
        fed=b.fed[:steps],
        kl={
            step: kl(a.logits[step], row)
            for step, row in b.logits.items()
            if step in a.logits and a.logits[step].shape == row.shape
        },
        parting=parting(a, b, steps),
        distance=float(np.nan_to_num(rows.errors, nan=np.inf, posinf=np.inf).max()) if rows else np.inf,
        stray=first_stray(rows, coarsest(table.format for table in tables if table)) if rows else None,
        fault=fault,
        unjudged_choice=sampled and fault is None and has_unjudged_choice(sides),
    )
