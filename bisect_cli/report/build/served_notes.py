"""What a comparison with a server warns of, and what it did not check."""

from __future__ import annotations

from collections.abc import Iterator

from bisect_cli.case.addresses import is_server
from bisect_cli.case.command import command_line
from bisect_cli.case.quoting import quote
from bisect_cli.case.types import Case, Options, Side
from bisect_cli.explain.served_outcome import ServedOutcome
from bisect_cli.judge.results import Note
from bisect_cli.recording.served import Model
from bisect_cli.report.build.parts import unused_fields
from bisect_cli.report.build.served_words import has_logprobs
from bisect_hooks.core.releases import RELEASE
from bisect_hooks.core.replies import Reply, ServerDescription

_WARNINGS = (RELEASE, "swallowed")  # kinds of an engine's own notes; the others say what was left out


def warnings(outcome: ServedOutcome) -> list[Note]:
    notes, measure, noun = [], outcome.measure, outcome.server.noun
    if measure.tried and measure.finding:
        message = f"No known mistake of these kinds gives {noun}'s values: {', '.join(measure.tried)}."
        notes.append(Note(kind="causes", message=message))
    is_unexplained = measure.finding and not measure.finding.causes
    if is_unexplained and measure.rounding and outcome.case.options.threshold is None:
        said = (
            "A quantised KV cache, or a coarser format than"
            if outcome.server.rounding
            else f"No format is known for {noun}. A coarser one than"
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
    return notes + [note for note in _disclosed(outcome) if note.kind in _WARNINGS]


def not_checked(outcome: ServedOutcome) -> list[Note]:
    unused = unused_fields(outcome.prompts)
    disclosed = [note for note in _disclosed(outcome) if note.kind not in _WARNINGS]
    layers = _layers_of_server(outcome) if is_server(outcome.case.b) else _layers_of_runtime(outcome)
    return [layers, *unused, *_left_out(outcome), *disclosed]


def _disclosed(outcome: ServedOutcome) -> list[Note]:
    notes = [Note(kind=note.kind, message=note.message) for note in outcome.server.notes]
    letter = "B" if outcome.swapped else "A"
    for note in outcome.trusted.notes if outcome.trusted else ():
        notes.append(Note(kind=note.kind, message=f"{letter}: {note.message}"))
    return notes


def _layers_of_server(outcome: ServedOutcome) -> Note:
    case, inside = outcome.case, outcome.server.inside
    if not isinstance(outcome.trusted, Model):
        message = "Whether the server computes the right model: give a checkpoint as A, and its address as B."
        return Note(kind="layers", message=message)
    model = inside.get("model") or case.a.settings.get("model")
    if not (inside and model):
        return Note(kind="layers", message="The layers: a server shows none.")
    command = _command(case, case.a, Side("b", {**inside, "model": model}))
    message = f"The layers: a server shows none. To look inside, with its flags as settings: {command}"
    return Note(kind="layers", message=message)


def _layers_of_runtime(outcome: ServedOutcome) -> Note:
    """The same two sides, each runtime replaced by the engine that can watch its graph."""
    case, trusted = outcome.case, outcome.trusted or outcome.server
    start = f"The layers: {outcome.server.noun} shows none"
    if not outcome.server.inside:
        return Note(kind="layers", message=f"{start}, and no other engine reads this graph.")
    a = case.a if isinstance(trusted, Model) or is_server(case.a) else _watched(case.a, trusted)
    b = _watched(case.b, outcome.server)
    command = _command(case, b, a) if outcome.swapped else _command(case, a, b)
    return Note(kind="layers", message=f"{start}. To compare them: {command}")


def _watched(side: Side, runtime: ServerDescription) -> Side:
    kept = {key: value for key, value in side.settings.items() if key == "model" or key.startswith("env.")}
    return Side(side.name, {**runtime.inside, **kept})


def _command(case: Case, a: Side, b: Side) -> str:
    return quote(command_line(Case(a, b, case.prompts, Options(steps=case.options.steps), case.prompt_files)))


def _left_out(outcome: ServedOutcome) -> Iterator[Note]:
    measure, kinds = outcome.measure, {probe.kind for probe in outcome.probes}
    noun, by_address = outcome.server.noun, is_server(outcome.case.b)
    if measure.limits and not measure.measured and outcome.case.options.threshold is None:
        yield Note(
            kind="limit",
            message="The limit is a usual one, not measured: that needs a checkpoint as the other side.",
        )
    if outcome.trusted and not outcome.tokens_compared:
        yield Note(
            kind="tokens",
            message=f"The prompt's ids: {noun} does not tell them, so at most their number was compared.",
        )
    if by_address and "load" not in kinds and has_logprobs(outcome):
        yield Note(kind="load", message="Requests among others.", rerun_with="--concurrency 8 --repeat 5")
    if "prefill" not in kinds:
        yield Note(
            kind="decode",
            message=f"Decode against prefill: {noun} could not be made to prefill its own tokens.",
        )
    elif by_address and not outcome.server.controls_cache:
        yield Note(
            kind="decode",
            message="A request cannot go round this server's cache, so a prefill may have come from it.",
        )
    if by_address and "cache" not in kinds:
        yield Note(kind="prefix_cache", message="A cache hit against a miss: the server reported no hit.")
    replies = [server.reply for _, server in outcome.answers if isinstance(server.reply, Reply)]
    choices = [choice for reply in replies for choice in reply.choices]
    if unseen := sum(not choice.seen for choice in choices):
        message = (
            f"The sampler at {unseen} of {len(choices)} steps: {noun} did not tell which token it chose."
        )
        yield Note(kind="sampling", message=message)
    if choices and (short := [n for n, reply in enumerate(replies) if len(reply.choices) < outcome.steps]):
        given = len(replies[short[0]].choices)
        message = (
            f"Later steps of request {short[0]}: only {given} of {outcome.steps} could be had from {noun}."
        )
        yield Note(kind="steps", message=message)
