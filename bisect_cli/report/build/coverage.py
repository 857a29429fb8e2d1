"""What was compared."""

from __future__ import annotations

from typing import Literal

from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.unpaired import suggest
from bisect_cli.referee.examine import plain_rule
from bisect_cli.report.model import Coverage
from bisect_cli.runs import runs
from bisect_hooks.core.names import CACHES, STATES, in_order, label, shown


def coverage(outcome: Outcome) -> Coverage:
    evidence = outcome.evidence
    compared = {site for sites in evidence.compared.values() for site in sites}
    rows = outcome.traces.b.manifest.watch.positions
    examined = len(outcome.survey.examined)
    likely_pairs, names = suggest(outcome.pairs[0]) if outcome.pairs else ([], {})
    regrouped = {*outcome.passes.a.renaming.regrouped, *outcome.passes.b.renaming.regrouped}
    return Coverage(
        depth=_depth(outcome),
        referee=None if plain_rule(outcome.case.options) else outcome.referee.name,
        tensors=in_order(sorted({shown(tensor) for _, tensor in compared})),
        layers=len({layer for layer, _ in compared} - {None}),
        compared=len(compared),
        weights=evidence.weights,
        cache=any(tensor in (*CACHES, *STATES) for _, tensor in compared),
        rows=None if rows is None else runs(rows),
        requests=None if examined == len(outcome.passes.all.lines) else examined,
        conventions=sorted(evidence.conventions | evidence.folded | regrouped),
        unpaired={
            side: sorted(label(*site) for site in lone) for side, lone in lone_tensors(outcome).items()
        },
        likely_pairs=likely_pairs,
        names=names,
    )


def lone_tensors(outcome: Outcome) -> dict[str, set[tuple[int | None, str]]]:
    """By side, those with no partner. The reference shows every module, and is not the side in question."""
    unpaired = outcome.evidence.unpaired
    sides = ["b"] if outcome.case.a.is_reference else ["a", "b"]
    return {side: unpaired[side] for side in sides if unpaired[side]}


def _depth(outcome: Outcome) -> Literal["layers", "logprobs", "tokens"]:
    if any(layer is not None for sites in outcome.evidence.compared.values() for layer, _ in sites):
        return "layers"
    sides = [side.choices for pair in outcome.pairs for side in (pair.a, pair.b)]
    return "logprobs" if sides and all(side.logits or side.output.logprobs for side in sides) else "tokens"
