"""A comparison with a server, in sentences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_cli.case.command import command_line, quote
from bisect_cli.case.fields import unused_notes
from bisect_cli.case.types import Case, Options, Side
from bisect_cli.explain.served_outcome import ServedOutcome
from bisect_cli.judge.results import Cause, Finding, Note, Verdict
from bisect_cli.record.served import Model
from bisect_cli.report.model import Impact
from bisect_cli.report.text import counted
from bisect_hooks.core.names import matches
from bisect_hooks.core.replies import Reply, ServerDescription

FINE_FORMATS = ("bfloat16", "int8")  # coarser ones leave as much room as a real fault takes
_PROBES = {
    "prefill": "decode against prefill",
    "cache": "a cache hit against a miss",
    "repeat": "a request against itself sent again",
    "load": "a request among others against itself alone",
}


def has_logprobs(outcome: ServedOutcome) -> bool:
    return bool(outcome.probes) if outcome.trusted is None else outcome.measure.distance is not None


def verdict(
    outcome: ServedOutcome, findings: Sequence[Finding], impact: Impact
) -> tuple[Verdict, str, list[Cause]]:
    if findings:
        return "diverge", _diverges(outcome, findings[0]), list(findings[0].causes)
    if gap := _gap(outcome):
        return "inconclusive", f"NO VERDICT: {gap}", []
    server, measure = _named(outcome.server), outcome.measure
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
            evidence=f"The server is as near as its format allows, yet the KL is {impact.kl:.3g} nats.",
            advice="Serve a wider format, or raise --max-kl.",
        )
        return (
            "diverge",
            f"DIVERGES with no fault found: KL {impact.kl:.3g} is above the limit of {impact.max_kl:.3g}",
            [cause],
        )
    a, b = (_trusted(outcome), server)[:: -1 if outcome.swapped else 1]
    how = "differ only by rounding"
    if outcome.case.options.threshold is not None:
        how = "are within the given threshold"
    elif measure.explained_by:
        how = f"differ by no more than {measure.explained_by} would explain"
    ignored = ", apart from what is ignored" if outcome.case.options.ignore else ""
    return "agree", f"AGREES on log-probabilities: A ({a}) and B ({b}) {how}{ignored}", []


def _named(server: ServerDescription) -> str:
    name = server.kind if "server" in server.kind else f"{server.kind} server"
    return f"{name} in {server.rounding.name}" if server.rounding else name


def _trusted(outcome: ServedOutcome) -> str:
    if isinstance(outcome.trusted, Model):
        description = outcome.trusted.source.description
        return f"{description.engine} in {description.dtype}"
    return _named(outcome.trusted or outcome.server)


def _diverges(outcome: ServedOutcome, first: Finding) -> str:
    request = f" in request {first.request}" if len(outcome.prompts) > 1 else ""
    if first.stage == "tokens":
        what = (
            "a built-in text"
            if first.position is None and "built-in" in first.causes[0].evidence
            else "the prompt"
        )
        return f"DIVERGES{request}: the server makes other tokens of {what}"
    if first.stage == "sampling":
        return f"DIVERGES{request} at step {first.step}: the server does not choose or stop as the model does"
    if first.error is None:
        return (
            f"DIVERGES{request} at step {first.step}: the server's reply is not finite, or unlike the model's"
        )
    size = f"{first.error:.2g} nats, allowed {first.threshold or 0:.2g}"
    if any(cause.kind in ("cache", "flaky") for cause in first.causes):
        return f"DIVERGES{request}: the server disagrees with itself, by {size}"
    if not has_logprobs(outcome):
        return f"DIVERGES{request} at step {first.step}: the server writes what the model finds unlikely, by {size}"
    return f"DIVERGES{request}: the server's log-probabilities are off by {size}"


def _gap(outcome: ServedOutcome) -> str | None:
    options, measure, url = outcome.case.options, outcome.measure, outcome.case.b.settings.get("url")
    server = f"the server at {url}" if url else "the server"
    if not has_logprobs(outcome):
        replies = [served.reply for _, served in outcome.answers]
        if any(choice.top for reply in replies if isinstance(reply, Reply) for choice in reply.choices):
            return f"{server} gives log-probabilities, but none that could be set beside another."
        return f"{server} gives no log-probabilities, and equal tokens alone do not show it right."
    if matches(options.ignore, None, "logits"):
        return "--ignore leaves nothing to judge: a server shows only its logits. Name fewer."
    if missing := [pattern for pattern in options.require if not matches([pattern], None, "logits")]:
        return f"--require {missing[0]} asks for tensors, and a server shows none."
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
        source = (
            "the model rounded to {} is {:.2g} off" if measure.measured else "{} usually gives about {:.2g}"
        )
        lines.append(
            f"log-probabilities at {counted(rows, 'position')}: {measure.distance:.2g} nats off; "
            + source.format(measure.rounding.name, measure.noise)
        )
    counts = {kind: sum(probe.kind == kind for probe in outcome.probes) for kind in _PROBES}
    if done := [
        f"{what} ({counted(counts[kind], 'time')})" for kind, what in _PROBES.items() if counts[kind]
    ]:
        lines.append(", ".join(done))
    return lines


def warnings(outcome: ServedOutcome) -> list[Note]:
    notes, measure = [], outcome.measure
    if measure.tried and measure.finding:
        message = f"No known mistake of these kinds gives the server's values: {', '.join(measure.tried)}."
        notes.append(Note(kind="causes", message=message))
    if (
        measure.finding
        and not measure.finding.causes
        and measure.rounding
        and outcome.case.options.threshold is None
    ):
        said = (
            "A quantised KV cache, or a coarser format than"
            if outcome.server.rounding
            else "The server does not say its format. A coarser one than"
        )
        message = f"{said} {measure.rounding.name}, would also take it further; format=NAME sets another."
        notes.append(Note(kind="format", message=message))
    if (
        isinstance(outcome.trusted, Model)
        and (dtype := outcome.trusted.source.description.dtype) != "float32"
    ):
        flag = f"-{'b' if outcome.swapped else 'a'} dtype=float32"
        notes.append(
            Note(
                kind="dtype",
                message=f"The model ran in {dtype}, which widens the limit. For a closer check, add {flag}.",
            )
        )
    return notes


def not_checked(outcome: ServedOutcome) -> list[Note]:
    unused = [Note(kind=kind, message=message) for kind, message in unused_notes(outcome.prompts)]
    disclosed = [Note(kind=note.kind, message=note.message) for note in outcome.server.notes]
    return [_layers(outcome), *unused, *_left_out(outcome), *disclosed]


def _layers(outcome: ServedOutcome) -> Note:
    case, inside = outcome.case, outcome.server.inside
    if not isinstance(outcome.trusted, Model):
        message = "Whether the server computes the right model: give a checkpoint as A, and its address as B."
        return Note(kind="layers", message=message)
    model = inside.get("model") or case.a.settings.get("model")
    if not (inside and model):
        return Note(kind="layers", message="The layers: a server shows none.")
    b = Side("b", {**inside, "model": model})
    looking = Case(case.a, b, case.prompts, Options(steps=case.options.steps), case.prompt_files)
    command = quote(command_line(looking))
    message = f"The layers: a server shows none. To look inside, with its flags as settings: {command}"
    return Note(kind="layers", message=message)


def _left_out(outcome: ServedOutcome) -> Iterator[Note]:
    measure, kinds = outcome.measure, {probe.kind for probe in outcome.probes}
    if measure.limits and not measure.measured and outcome.case.options.threshold is None:
        yield Note(
            kind="limit",
            message="The limit is a usual one, not measured: that needs a checkpoint as the other side.",
        )
    if outcome.trusted and not outcome.tokens_compared:
        yield Note(
            kind="tokens",
            message="The prompt's ids: the server does not tell them, so at most their number was compared.",
        )
    if "load" not in kinds and has_logprobs(outcome):
        yield Note(kind="load", message="Requests among others.", rerun_with="--concurrency 8 --repeat 5")
    if "prefill" not in kinds:
        yield Note(
            kind="decode",
            message="Decode against prefill: the server could not be made to prefill its own tokens.",
        )
    elif not outcome.server.controls_cache and "url" in outcome.case.b.settings:
        yield Note(
            kind="decode",
            message="A request cannot go round this server's cache, so a prefill may have come from it.",
        )
    if "cache" not in kinds:
        yield Note(kind="prefix_cache", message="A cache hit against a miss: the server reported no hit.")
    replies = [server.reply for _, server in outcome.answers if isinstance(server.reply, Reply)]
    choices = [choice for reply in replies for choice in reply.choices]
    if unseen := sum(not choice.seen for choice in choices):
        message = (
            f"The sampler at {unseen} of {len(choices)} steps: the server did not tell which token it chose."
        )
        yield Note(kind="sampling", message=message)
    if choices and (short := [n for n, reply in enumerate(replies) if len(reply.choices) < outcome.steps]):
        given = len(replies[short[0]].choices)
        message = f"Later steps of request {short[0]}: only {given} of {outcome.steps} could be had from the server."
        yield Note(kind="steps", message=message)
