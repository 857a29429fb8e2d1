"""Does the culprit matter? Heal it in the faulty side, and carry it alone into a healthy one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_cli.case.types import Side
from bisect_cli.errors import NoVerdict
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.outputs import DEFAULT_MAX_KL, kl
from bisect_cli.judge.recorded import Line, Recorded
from bisect_cli.judge.results import Finding, Letter, Trial
from bisect_cli.judge.vocabulary import shared_vocabulary
from bisect_cli.recording.adapted import AdaptedCheckpoint
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.sources import Source, Sources
from bisect_cli.referee.interface import Referee
from bisect_hooks.core.names import BY_POSITION, CACHES, NORMS, STATES, label, shown, unlabel
from bisect_hooks.core.recording import Job
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import UNWATCHED

REMAINING = 0.2  # a trial confirms the culprit when it leaves at most this share of the KL between the sides


def trials(
    sources: Sources, passes: Passes, traces: Traces, referee: Referee, faults: Sequence[Fault]
) -> list[Trial]:
    """Both put one side's rows into the other, so they need a patchable engine and every faulty row recorded."""
    first = faults[0].finding
    sparse = any(trace.manifest.watch.positions is not None for trace in (traces.a, traces.b))
    if first.stage in ("tokens", "sampling") or first.tensor == "logits" or first.method == "fixed":
        return []
    if first.side == "both" or (sparse and first.stage != "decode"):
        return []
    if any(cause.kind in ("flaky", "replicas", "compile") for cause in first.causes):
        return []  # the recorded rows are not those that the side runs on
    bad: Letter = "a" if first.side == "a" else "b"
    good: Letter = "b" if bad == "a" else "a"
    labels, what = _culprits(first, [fault.finding for fault in faults], traces.of(bad))
    line = next(line for line in passes.work.lines if line.number == first.request)
    if not labels or passes.alone:
        return []

    def run(source: Source | None, given: Trace) -> Trace | None:
        try:
            if source is None or not source.live or not source.description.patchable:
                return None
            asked = passes.work.around([line]).following(traces.of(passes.leader))
            return source.record(Job(asked, UNWATCHED, str(given.path), labels))
        except NoVerdict:
            return None  # the verdict stands without it, and the report says that it is unconfirmed

    apart, found = _gap(traces.of(good), traces.of(bad), line), []
    if not apart.kl:
        return []  # the outputs are the same, so there is nothing to explain
    passes.progress("Confirming the culprit", None)
    names = good.upper(), bad.upper()
    if healed := run(passes.source(bad), traces.of(good)):
        gap = _gap(traces.of(good), healed, line)
        result = gap.likeness if gap.closes(apart) else "still differs from"
        message = f"With {names[0]}'s {what} put in, {names[1]} {result} {names[0]}: {gap.against(apart)}."
        found.append(Trial(kind="heal", confirmed=gap.closes(apart), message=message, kl=gap.kl))
    healthy: Source | None = passes.source(good)
    if healthy and not (healthy.live and healthy.description.patchable):
        is_plain = referee.checkpoint and not isinstance(referee.checkpoint, AdaptedCheckpoint)
        model = str(referee.checkpoint.folder) if referee.checkpoint and is_plain else None
        config = {key: value for key, value in healthy.settings.items() if key.startswith("config.")}
        healthy = sources.add(Side("referee", {"engine": "jax", "model": model, **config})) if model else None
    if carried := run(healthy, traces.of(bad)):
        gap = _gap(traces.of(bad), carried, line)
        result = gap.likeness if gap.closes(apart) else "does not answer as"
        message = f"With only {names[1]}'s {what} put in, a healthy model {result} {names[1]}: {gap.against(apart)}."
        found.append(Trial(kind="carry", confirmed=gap.closes(apart), message=message, kl=gap.kl))
    return found


def _culprits(first: Finding, findings: Sequence[Finding], trace: Trace) -> tuple[tuple[str, ...], str]:
    """The first finding in all its layers. Norms that fail for one reason are one culprit."""
    kinds = [cause.kind for cause in first.causes]
    alike = [f for f in findings if f.tensor in NORMS and [cause.kind for cause in f.causes] == kinds]
    group = alike if first.tensor in NORMS and kinds else [first]
    recorded = trace.names()
    sites: set[tuple[int | None, str]] = set()
    for found in group:
        layers = {found.layer, *found.layers}
        if found.error is None and found.layer is not None:
            # After a value that is not finite, the later layers could not be judged, and may do the same.
            layers |= {layer for layer, _ in recorded if layer is not None and layer > found.layer}
        for layer in layers:
            sites |= {(layer, tensor) for tensor in _carriers(found, layer, trace, recorded)} & recorded
    if (None, "final_norm") in sites and len(group) < len(findings):
        return (), ""  # it alone decides the logits, and would bring the other faults' effects with it
    names = sorted({shown(tensor) for _, tensor in sites})
    words = " and ".join(names)
    if first.module and any(":" in name for name in names):
        words = f"values in {first.module}"
    return tuple(sorted(label(*site) for site in sites)), "norms" if len(group) > 1 else words


def _carriers(
    found: Finding, layer: int | None, trace: Trace, recorded: Collection[tuple[int | None, str]]
) -> list[str]:
    """The tensors of a layer through which the fault reaches the rest of the model."""
    tensor = found.tensor
    if ":output" in tensor:  # such as a router's weights, which go with its choice
        module = tensor.partition(":output")[0]
        return [name for _, name in recorded if name.partition(":output")[0] == module]
    if tensor in (*BY_POSITION, *STATES) and trace.manifest.description.every_module:
        return _made_by_its_keeper(trace, layer, tensor)
    if tensor in ("gate", "up") and (layer, "router") in recorded:
        return ["mlp_out"]
    if tensor.endswith("_rope"):
        return ["q_rope", "k_rope"]
    if tensor in CACHES:  # a cache is read, not passed on
        return ["attn"]
    return [tensor]


def _made_by_its_keeper(trace: Trace, layer: int | None, kept: str) -> list[str]:
    """What a state or cache does to the model is all in the other points of the module that keeps it."""
    origins = trace.manifest.description.origins
    keeper = origins.get(label(layer, kept))
    names = [
        unlabel(text)[1] for text, origin in origins.items() if keeper and origin.module == keeper.module
    ]
    return [name for name in names if shown(name) not in (*BY_POSITION, *STATES)]


@dataclass(frozen=True)
class _Gap:
    kl: float
    same: int
    steps: int

    def closes(self, apart: _Gap) -> bool:
        """Any finite garbage is within a share of an infinite KL, so there the usual limit decides."""
        return self.kl <= (REMAINING * apart.kl if apart.kl < np.inf else DEFAULT_MAX_KL)

    @property
    def likeness(self) -> str:
        return "answers as" if self.same == self.steps else "comes much closer to"

    def against(self, apart: _Gap) -> str:
        return (
            f"KL {self.kl:.2g} instead of {apart.kl:.2g}, the same token at {self.same} of {self.steps} steps"
        )


def kl_between(first: Trace, second: Trace, line: Line) -> float:
    return _gap(first, second, line).kl


def _gap(first: Trace, second: Trace, line: Line) -> _Gap:
    steps = min(trace.request(line.request).steps for trace in (first, second))
    vocab = shared_vocabulary(first, second)
    a, b = (Recorded(trace, line, steps, vocab).choices for trace in (first, second))
    values = []
    for step, x in a.logits.items():
        y = b.logits.get(step)
        if y is not None and x.shape == y.shape:
            lost_on_both = not np.isfinite(x).all() and not np.isfinite(y).all()
            values.append(0.0 if lost_on_both else kl(x, y))
    same = sum(x == y for x, y in zip(a.output.tokens, b.output.tokens))
    return _Gap(float(np.mean(values)) if values else np.inf, same, steps)
