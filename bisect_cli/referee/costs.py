"""What each quantised weight does to its operation's output, on the side's own inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from bisect_cli.judge.allowance import operands
from bisect_cli.judge.evidence import AddedError, Evidence
from bisect_cli.judge.replayed import Replayed, SideWeights
from bisect_cli.judge.results import Cost
from bisect_cli.judge.rows import Compared
from bisect_hooks.core.distance import distance, median, norms, scales
from bisect_hooks.core.formats import bfloat16_bits, integer_format, widen
from bisect_hooks.core.names import LINEARS, label, unlabel
from bisect_hooks.core.operators import MOST_WEIGHED_TOKENS


def input_of(
    layer: int | None, weight: str, replayed: Replayed, aliases: Mapping[str, str]
) -> Compared | None:
    """The rows that a weight was multiplied by, if the side recorded them."""
    names = operands(weight, replayed.contexts) if weight in LINEARS else []
    name = names[0] if names else f"{weight.removesuffix('.weight')}:input"
    if name not in replayed.contexts:
        name = unlabel(aliases.get(label(layer, name), ""))[1]
    return replayed.contexts[name].compared if name in replayed.contexts else None


def add_costs(
    evidence: Evidence,
    layer: int | None,
    weights: SideWeights,
    replayed: Replayed,
    aliases: Mapping[str, str],
) -> None:
    for name, positions, exact, made in _outputs(layer, weights, replayed, aliases):
        tensor, errors = name.removesuffix(".weight"), distance(exact, made, scales(norms(exact)))
        evidence.costs.append(
            Cost(layer=layer, tensor=tensor, format=weights.used[name].format, error=median(errors))
        )
        if weights.used[name].quantizer and positions.max() < MOST_WEIGHED_TOKENS:
            added = bfloat16_bits(np.nan_to_num(made - exact, posinf=0, neginf=0))
            evidence.added_errors[label(layer, tensor)] = AddedError(positions, added)


def _outputs(
    layer: int | None, weights: SideWeights, replayed: Replayed, aliases: Mapping[str, str]
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """For each weight: its name, the positions, and the output with the true weight and with the side's."""
    names = [name for name, weight in weights.used.items() if integer_format(weight.format)]
    if names and replayed.again:
        true = {name: replace(w, input_format=None, input_range=None) for name, w in weights.due.items()}
        exact = replayed.again(true).own
        for name in filter(replayed.contexts.__contains__, names):
            rows = replayed.contexts[name].compared
            yield name, rows.positions, exact[name], rows.expected
        return
    for name in names:
        inputs, due, own = input_of(layer, name, replayed, aliases), weights.due.get(name), weights.used[name]
        if inputs and due and due.values.shape[1:] == inputs.actual.shape[1:] == own.values.shape[1:]:
            exact_rows, made = (inputs.actual @ widen(weight.values).T for weight in (due, own))
            yield name, inputs.positions, exact_rows, made
