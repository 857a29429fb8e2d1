"""The verdict on a server, and what it rests on, in sentences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from bisect_cli.case.addresses import is_server
from bisect_cli.case.types import Side
from bisect_cli.explain.served_outcome import ServedOutcome
from bisect_cli.judge.results import Cause, Finding, Verdict
from bisect_cli.recording.served import Model
from bisect_cli.report.model import Impact
from bisect_cli.report.text import counted
from bisect_hooks.core.names import matches
from bisect_hooks.core.replies import Reply, ServerDescription

T = TypeVar("T")

FINE_FORMATS = ("bfloat16", "int8")  # coarser ones leave as much room as a real fault takes
_PROBES = {
    "prefill": "decode against prefill",
    "cache": "a cache hit against a miss",
    "repeat": "a request against itself sent again",
    "load": "a request among others against itself alone",
}


def in_order(outcome: ServedOutcome, of_trusted: T, of_server: T) -> tuple[T, T]:
    """As the user's A and B."""
    return (of_server, of_trusted) if outcome.swapped else (of_trusted, of_server)


def has_logprobs(outcome: ServedOutcome) -> bool:
    return bool(outcome.probes) if outcome.trusted is None else outcome.measure.distance is not None


def verdict(
    outcome: ServedOutcome, findings: Sequence[Finding], impact: Impact
) -> tuple[Verdict, str, list[Cause]]:
    if findings:
        return "diverge", _diverges(outcome, findings[0]), list(findings[0].causes)
    if gap := _gap(outcome):
        return "inconclusive", f"NO VERDICT: {gap}", []
    server, measure = _named(outcome.case.b, outcome.server), outcome.measure
    if outcome.trusted is None:
        return (
            "agree",
            f"AGREES on log-probabilities: {server} agrees with itself; it was not compared with a model",
            [],
        )
    if impact.kl is not None and impact.max_kl is not None and impact.kl > impact.max_kl:
        quantised = measure.rounding is not None and measure.rounding.weights.startswith("int")
        cause = Cause(
            kind="quantization" if quantised else "precision",
            evidence=f"The KL is {impact.kl:.3g} nats, though {outcome.server.noun} is as near as its format allows.",
            advice="Use a wider format, or raise --max-kl.",
        )
        return (
            "diverge",
            f"DIVERGES with no fault found: KL {impact.kl:.3g} is above the limit of {impact.max_kl:.3g}",
            [cause],
        )
    a, b = in_order(outcome, _trusted(outcome), server)
    how = "differ only by rounding"
    if outcome.case.options.threshold is not None:
        how = "are within the given threshold"
    elif measure.explained_by:
        how = f"differ by no more than {measure.explained_by} would explain"
    ignored = ", apart from what is ignored" if outcome.case.options.ignore else ""
    return "agree", f"AGREES on log-probabilities: A ({a}) and B ({b}) {how}{ignored}", []


def _named(side: Side, server: ServerDescription) -> str:
    if is_server(side):
        name = server.kind if "server" in server.kind else f"{server.kind} server"
    else:
        name = side.settings["engine"]
    return f"{name} in {server.rounding.name}" if server.rounding else name


def _trusted(outcome: ServedOutcome) -> str:
    if isinstance(outcome.trusted, Model):
        description = outcome.trusted.source.description
        return f"{description.engine} in {description.dtype}"
    return _named(outcome.case.a, outcome.trusted or outcome.server)


def _diverges(outcome: ServedOutcome, first: Finding) -> str:
    noun = outcome.server.noun
    request = f" in request {first.request}" if len(outcome.prompts) > 1 else ""
    if first.stage == "tokens":
        what = (
            "a built-in text"
            if first.position is None and "built-in" in first.causes[0].evidence
            else "the prompt"
        )
        return f"DIVERGES{request}: {noun} makes other tokens of {what}"
    if first.stage == "sampling":
        return f"DIVERGES{request} at step {first.step}: {noun} does not choose or stop as the model does"
    if first.error is None and first.method == "exact":
        return f"DIVERGES{request} at step {first.step}: {noun} does not always give the same answer"
    if first.error is None:
        return f"DIVERGES{request} at step {first.step}: {noun}'s reply is not finite, or unlike the model's"
    size = f"{first.error:.2g} nats, allowed {first.threshold or 0:.2g}"
    if any(cause.kind in ("cache", "flaky") for cause in first.causes):
        return f"DIVERGES{request}: {noun} disagrees with itself, by {size}"
    if not has_logprobs(outcome):
        return (
            f"DIVERGES{request} at step {first.step}: {noun} writes what the model finds unlikely, by {size}"
        )
    return f"DIVERGES{request}: {noun}'s log-probabilities are off by {size}"


def _gap(outcome: ServedOutcome) -> str | None:
    options, measure, url = outcome.case.options, outcome.measure, outcome.case.b.settings.get("url")
    server = f"the server at {url}" if url else outcome.server.noun
    if not has_logprobs(outcome):
        replies = [served.reply for _, served in outcome.answers]
        if any(choice.top for reply in replies if isinstance(reply, Reply) for choice in reply.choices):
            return f"{server} gives log-probabilities, but none that could be set beside another."
        return f"{server} gives no log-probabilities, and equal tokens alone do not show it right."
    if matches(options.ignore, None, "logits"):
        return f"--ignore leaves nothing to judge: {outcome.server.noun} shows only its logits. Name fewer."
    if missing := [pattern for pattern in options.require if not matches([pattern], None, "logits")]:
        return f"--require {missing[0]} asks for tensors, and {outcome.server.noun} shows none."
    compared = {one.number for one in outcome.followed if any(value is not None for value in one.distances)}
    if outcome.trusted and (left := sorted(set(range(len(outcome.prompts))) - compared)):
        return f"no log-probability of request {left[0]} from {server} could be compared."
    if measure.explained_by not in (None, *FINE_FORMATS):
        letter = "a" if outcome.swapped else "b"
        return (
            f"{server} is {measure.distance:.2g} nats off, and does not say its weights' format. "
            f"{measure.explained_by} or a coarser one would explain that, and int8 would not. "
            f"Give it with -{letter} format=NAME."
        )
    return None


def checks(outcome: ServedOutcome) -> list[str]:
    lines, measure = [], outcome.measure
    rows = sum(value is not None for one in outcome.followed for value in one.distances)
    if measure.distance is not None and measure.rounding:
        if measure.measured:
            usual = f"the model rounded to {measure.rounding.name} is {measure.noise:.2g} off"
        else:
            usual = f"{measure.rounding.name} usually gives about {measure.noise:.2g}"
        lines.append(
            f"log-probabilities at {counted(rows, 'position')}: {measure.distance:.2g} nats off; {usual}"
        )
    counts = {kind: sum(probe.kind == kind for probe in outcome.probes) for kind in _PROBES}
    if done := [
        f"{what} ({counted(counts[kind], 'time')})" for kind, what in _PROBES.items() if counts[kind]
    ]:
        lines.append(", ".join(done))
    return lines
