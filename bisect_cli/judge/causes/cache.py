"""What a cache entry holds instead: nothing, another position, or an outdated value."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.causes.hypothesis import Hypothesis, Sample, listed
from bisect_cli.judge.causes.rope import Pairs, fit_frequencies
from bisect_cli.judge.faults import FaultContext
from bisect_cli.judge.results import Cause
from bisect_hooks.core.history import History
from bisect_hooks.core.names import CACHES

_UNRELATED = 0.5  # a smaller error could be a narrow format
_SLOTS = "Check the slot that each step writes to, and when the cache rolls or wraps."


def cache_faults(context: FaultContext, sample: Sample) -> Iterator[Hypothesis]:
    rows = sample.rows
    history = context.keys if rows.tensor == "k_cache" else context.values
    if rows.tensor not in CACHES or not history or history.width != rows.actual.shape[1]:
        return
    whole, step = context.compared, rows.steps[sample.first]
    spoilt = listed("position", np.unique(whole.positions[whole.failing & (whole.steps == step)]))
    when = f"After {f'decode step {step}' if step else 'prefill'}, {sample.who}'s cache"
    yield Hypothesis(
        "cache", f"{when} holds zeros, or nothing, for {spoilt}", _SLOTS, np.zeros_like(rows.actual)
    )

    outdated = np.full_like(rows.actual, np.nan)
    for some, state in _written(history, rows.steps - 1):
        outdated[some] = state[rows.positions[some]]
    claim = (
        f"{when} still holds the old entries for {spoilt}, which are out of date{_turned(context, sample)}"
    )
    yield Hypothesis(
        "cache", claim, "Refill the cache when RoPE's frequencies, or the tokens, change.", outdated
    )

    values, sources = rows.expected.copy(), np.full(len(rows.steps), -1)
    for some, state in _written(history, rows.steps):
        choices = np.vstack([np.zeros((1, history.width)), np.nan_to_num(state, posinf=0, neginf=0)])
        matches = 2 * rows.actual[some] @ choices.T - np.square(choices).sum(1)
        sources[some] = np.argmax(matches, axis=1) - 1
        values[some] = choices[sources[some] + 1]
    position, source = rows.positions[sample.first], sources[sample.first]
    together = sample.failing[(rows.steps[sample.failing] == step) & (sources[sample.failing] >= 0)]
    shifts = sources[together] - rows.positions[together]
    held = "zeros" if source < 0 else f"the entry of position {source:,}"
    how = "is shifted" if len(shifts) > 1 and np.ptp(shifts) == 0 else "is overwritten"
    claim = f"{when} {how} at {spoilt}: position {position:,} holds {held}"
    yield Hypothesis("cache", claim, _SLOTS, values, 2)


def foreign_entry(context: FaultContext, sample: Sample) -> Cause | None:
    """Where the write itself was recorded, an entry unlike it is the cache's fault, whatever it holds."""
    rows, row = sample.rows, sample.first
    history = context.keys if rows.tensor == "k_cache" else context.values
    if rows.tensor not in CACHES or not history or not history.written:
        return None
    written = next(_written(history, rows.steps[[row]]))[1][rows.positions[row]]
    if not np.array_equal(written, rows.expected[row]) or not _UNRELATED < rows.errors[row] < np.inf:
        return None
    evidence = (
        f"{sample.who}'s cache does not hold what was written for position {rows.positions[row]:,} "
        f"(error {rows.errors[row]:.2g})."
    )
    return Cause(
        kind="cache", evidence=evidence, advice="Look for a lost write, or a slot shared between requests."
    )


def _written(history: History, steps: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each of `steps` [row], its rows and all that had been written by its end [position, channel]."""
    state = history.blank()
    for step in range(steps.max() + 1):
        if history.written:
            history.write(state, step)
        else:  # only the cache was read, so an entry's first value stands for what was written
            state = np.where(np.isnan(state), history.at(step), state)
        if (steps == step).any():
            yield np.flatnonzero(steps == step), state


def _turned(context: FaultContext, sample: Sample) -> str:
    """Words for it, if the kept keys are the right ones but for RoPE's frequencies."""
    rows, spec = sample.rows, context.spec
    if (
        rows.tensor != "k_cache"
        or not spec
        or rows.layer is None
        or not (rope := spec.layers[rows.layer].rope)
    ):
        return ""
    if rows.actual.shape[1] % spec.head_dim:
        return ""
    pairs, failing = Pairs(spec.head_dim, rope.dims, rope.interleaved), sample.failing
    due, actual = rows.expected[failing], rows.actual[failing]
    extra = fit_frequencies(pairs.measure(due, actual), rows.positions[failing])
    values = pairs.turned(
        rows.expected, pairs.gain(due, actual) * np.exp(1j * np.outer(rows.positions, extra))
    )
    if not sample.test(Hypothesis("rope", "", "", values)):
        return ""
    return (
        f": they were rotated with other frequencies, by up to {np.abs(extra).max():.3g} radians a position"
    )
