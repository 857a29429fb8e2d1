"""What a comparison of two decoders did not check, and how to check it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from bisect_cli.case.command import record_words
from bisect_cli.case.quoting import quote
from bisect_cli.case.secrets import REDACTED
from bisect_cli.explain.drafts import untried
from bisect_cli.explain.encoder_outcome import EncoderOutcome
from bisect_cli.explain.findings import MOST_EXPLAINED
from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.results import Note
from bisect_cli.judge.vocabulary import shared_vocabulary
from bisect_cli.recording.requests import has_text
from bisect_cli.recording.watch import borders
from bisect_cli.referee.examine import plain_rule
from bisect_cli.report.build.coverage import lone_tensors
from bisect_cli.report.build.left_out import without_template
from bisect_cli.report.build.parts import unused_fields
from bisect_cli.report.text import listed
from bisect_cli.runs import as_rows_option
from bisect_hooks.core.names import CACHES, STATES, in_order, matches
from bisect_hooks.core.releases import RELEASE
from bisect_hooks.core.types import Description

PAST_A_BORDER = 8  # tokens
_BORDERS = {
    "window": "the sliding window",
    "original_context": "the original context",
    "chunk": "a prefill chunk",
    "rotation": "the length at which the cache rotates",
    "cache_quantization": "the length at which the cache is quantised",
}


def notes_of(letter: str, side: Description) -> list[Note]:
    return [Note(kind=note.kind, message=f"{letter}: {note.message}") for note in side.notes]


def engines_notes(outcome: Outcome) -> list[Note]:
    notes = notes_of("B", outcome.traces.b.manifest.description)
    if not outcome.passes.alone:
        notes += notes_of("A", outcome.traces.a.manifest.description)
    return notes


def not_replayed(outcome: Outcome | EncoderOutcome) -> Iterator[Note]:
    if outcome.referee.name is None and not plain_rule(outcome.case.options):
        message = f"No operation was recomputed, since {outcome.referee.why_not}. So only gross faults show."
        yield Note(kind="replay", message=f"{message} --referee names a checkpoint to replay on.")


def ignored_patterns(
    patterns: Sequence[str], compared: Sequence[tuple[int | None, str]], in_towers: Collection[str]
) -> Iterator[Note]:
    """`compared` are layers and tensors, and `in_towers` the patterns that fit something in a tower."""
    for pattern in patterns:
        if pattern in in_towers or any(matches([pattern], *site) for site in compared):
            yield Note(kind="ignored", message=f"Ignored as asked: {pattern}.")
        else:
            yield Note(kind="ignored", message=f"--ignore {pattern} matches no tensor that was compared.")


def not_checked(outcome: Outcome) -> list[Note]:
    passes = outcome.passes
    disclosed = [note for note in engines_notes(outcome) if note.kind != RELEASE]
    unused = unused_fields(passes.prompts)
    return [
        *disclosed,
        *unused,
        *_hidden_secrets(outcome),
        *_borders(outcome),
        *untried(outcome.pairs),
        *_rows(outcome),
        *_requests(outcome),
        *_steps(outcome),
        *_tensors(outcome),
        *_stages(outcome),
        *_findings(outcome),
    ]


def _borders(outcome: Outcome) -> Iterator[Note]:
    passes = outcome.passes
    reached = max((len(sides.b.line.prompt) + sides.b.steps - 2 for sides in outcome.pairs), default=0)
    both = [*borders(passes.b.description).items(), *borders(passes.a.description).items()]
    for kind, position in dict.fromkeys(both):
        if reached < position:
            message = f"The run never went past {_BORDERS.get(kind, f'a {kind}')} ({position:,} positions)."
            longer, cramped = _longer_prompt(outcome, position)
            if longer is None:
                yield Note(kind=kind, message=f"{message} {cramped} takes no prompt so long, as it is set.")
            elif passes.a.live and passes.b.live:
                yield Note(kind=kind, message=message, rerun_with=longer)
            else:
                yield Note(kind=kind, message=f"{message} Record again with {longer}.")


def _longer_prompt(outcome: Outcome, border: int) -> tuple[str | None, str]:
    """The option for a prompt that crosses a border and fits both sides, if any does, and the side with less room."""
    steps = max(request.steps for request in outcome.passes.work.requests)
    wanted = border + PAST_A_BORDER
    room = {}
    for side in (outcome.passes.b, outcome.passes.a):
        limits = side.description
        by_cache = limits.max_length - steps + 1 if limits.max_length else wanted
        room[side.side.name.upper()] = min(wanted, by_cache, limits.max_prompt or wanted)
    cramped = min(room, key=room.__getitem__)
    return f"--prompt-length {room[cramped]}" if room[cramped] + steps - 2 >= border else None, cramped


def _hidden_secrets(outcome: Outcome) -> Iterator[Note]:
    sides = outcome.case.a, outcome.case.b
    if keys := {key: None for side in sides for key, value in side.settings.items() if value == REDACTED}:
        yield Note(
            kind="redacted", message=f"Left unset, as the value given is {REDACTED}: {', '.join(keys)}."
        )


def _rows(outcome: Outcome) -> Iterator[Note]:
    passes, rows = outcome.passes, outcome.traces.b.manifest.watch.positions
    if rows is not None:
        longest = max(len(line.prompt) for line in passes.work.lines)
        message = (
            f"{len(rows)} of {longest:,} prompt positions were checked in full, and the rest only roughly."
        )
        yield Note(kind="rows", message=message, rerun_with="--rows all" if passes.b.live else None)
    wanted = as_rows_option(outcome.unseen_rows)
    for source in (passes.a, passes.b) if wanted else ():
        if not source.live:
            command, left_out = record_words(source.settings)
            command += ["--follow", str(source.side.trace), "--rows", wanted, "-o", "zoom.trace"]
            message = f"{source.side.name.upper()}'s trace lacks rows that are worth a look. Get them with: "
            rest = (
                f" (and its {', '.join(left_out)}, which may run code, if you trust them)" if left_out else ""
            )
            yield Note(kind="rows", message=message + quote(command) + rest)


def _requests(outcome: Outcome) -> Iterator[Note]:
    passes = outcome.passes
    if passes.work != passes.all and len(outcome.survey.examined) < len(passes.all.lines):
        dug = listed([str(line.number) for line in passes.work.lines], 12)
        message = (
            f"Of {len(passes.all.lines):,} requests, the layers were checked in the worst by logits: {dug}."
        )
        yield Note(kind="requests", message=message, rerun_with="--rows all")


def _steps(outcome: Outcome) -> Iterator[Note]:
    for sides in outcome.pairs:
        compared = outcome.evidence.compared[sides.b.line.number].get((None, "logits"), set())
        if outcome.passes.alone and 0 < len(compared) < sides.b.steps:
            message = f"Only these steps were compared with a cache-free pass: {as_rows_option(compared)}."
            yield Note(kind="steps", message=message)
            break
        asked = outcome.case.options.steps or sides.b.trace.request(sides.b.line.request).steps
        if sides.b.steps < asked:
            message = (
                f"The traces share only {sides.b.steps} of {asked} steps. Record the second with --follow."
            )
            yield Note(kind="steps", message=message)
            break


def _tensors(outcome: Outcome) -> Iterator[Note]:
    """Tensors and weights that were judged less closely than usual, or not at all."""
    evidence = outcome.evidence
    for side, lone in lone_tensors(outcome).items():
        if names := in_order(sorted({tensor for _, tensor in lone if ":" not in tensor})):
            yield Note(
                kind="tensors", message=f"{side.upper()}'s tensors with no partner: {listed(names, 12)}."
            )
    yield from not_replayed(outcome)
    if evidence.folded:
        names = in_order(sorted(evidence.folded))
        yield Note(
            kind="folded",
            message=f"Judged only by their block's end, as a constant is folded in: {', '.join(names)}.",
        )
    if evidence.refolded:
        names = in_order(sorted(evidence.refolded))
        message = (
            f"Compared up to a scale for each channel, which AWQ and SmoothQuant fold in: {', '.join(names)}."
        )
        yield Note(kind="folded", message=message)
    if count := evidence.calibrated:
        weights = "1 weight is" if count == 1 else f"{count} weights are"
        message = (
            f"{weights} further off than rounding alone goes, as after GPTQ, and held only to these prompts."
        )
        yield Note(kind="calibrated", message=message)
    if vocab := shared_vocabulary(outcome.traces.a, outcome.traces.b):
        message = f"The vocabularies differ in size. Only the {vocab:,} tokens that both have were compared."
        yield Note(kind="vocabulary", message=message)
    if faint := sorted(evidence.faint_updates):
        message = (
            f"In these weights the adapter's update could not be told from rounding: {listed(faint, 6)}."
        )
        yield Note(kind="adapter", message=message)


def _stages(outcome: Outcome) -> Iterator[Note]:
    evidence, passes, options = outcome.evidence, outcome.passes, outcome.case.options
    if not evidence.weights:
        yield Note(kind="weights", message="B's weights were not compared.")
    compared = {site for sites in evidence.compared.values() for site in sites}
    if not any(tensor in (*CACHES, *STATES) for _, tensor in compared):
        yield Note(kind="cache", message="B's KV cache was not read.")
    if (
        has_text(passes.prompts)
        and not without_template(outcome)
        and None in (passes.own_ids("a"), passes.own_ids("b"))
    ):
        yield Note(kind="tokens", message="One side could not tokenize the prompt, and took the other's ids.")
    stages = [(None, "tokens"), (None, "inputs"), (None, "sampling")]
    yield from ignored_patterns(options.ignore, [*stages, *compared], evidence.towers.ignored)
    if evidence.expert_flips and outcome.referee.name is None and not plain_rule(options):
        yield Note(kind="experts", message="No position after the first that got other experts was judged.")


def _findings(outcome: Outcome) -> Iterator[Note]:
    if (untested := len(outcome.faults) - MOST_EXPLAINED) > 0:
        message = f"Causes were tested for the first {MOST_EXPLAINED} findings, not for the other {untested}."
        yield Note(kind="causes", message=message)
    if (
        outcome.faults
        and not outcome.confirmation
        and outcome.faults[0].finding.stage in ("weights", "prefill", "decode")
    ):
        sparse = outcome.traces.b.manifest.watch.positions is not None and outcome.passes.b.live
        message = "What the culprit alone does to the output was not tested."
        yield Note(kind="confirmation", message=message, rerun_with="--rows all" if sparse else None)
