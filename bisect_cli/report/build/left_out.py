"""What could change the output and was not tried: generation settings, templates, and parts of the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.results import SIDES, Difference, Letter, Note
from bisect_cli.judge.sampling import shown_value, standard_for
from bisect_cli.report.text import listed
from bisect_hooks.core.sampling import LOOPS
from bisect_hooks.core.types import Unrun


def left_out(outcome: Outcome, differences: Sequence[Difference]) -> Iterator[Note]:
    """`differences` are those of the kind `generation`."""
    for part in unrun_parts(outcome):
        message = (
            f"{part.name} holds {part.share:.0%} of the model's weights, and was neither run nor compared."
        )
        yield Note(kind="unrun", message=message)
    for clause in unshown_towers(outcome):
        yield Note(kind="unrun", message=f"{clause}.")
    yield from _templates(outcome, differences)
    if not any(fault.finding.stage == "sampling" for fault in outcome.faults):
        yield from _unreached(differences)
        yield from _disobeyed(outcome)
    yield from _loops(outcome)
    parted = any(answer.a.tokens[:-1] != answer.fed[:-1] for answer in outcome.survey.answers.values())
    if parted and outcome.case.a.is_reference:
        message = (
            "A did not generate on its own. Each of its tokens is its first choice after B's earlier ones."
        )
        yield Note(kind="generation", message=message)
    if any(answer.unjudged_choice for answer in outcome.survey.answers.values()):
        message = (
            "Both sides change their logits in ways that they do not declare, so their different choices were "
            "not judged."
        )
        yield Note(kind="sampling", message=message, rerun_with="-s dtype=float32")
    if (
        outcome.pairs
        and all(sides.b.steps == 1 for sides in outcome.pairs)
        and outcome.case.options.steps == 1
    ):
        live = outcome.passes.a.live and outcome.passes.b.live
        message = "With one step, nothing was decoded: no token attended to the KV cache."
        yield Note(kind="decode", message=message, rerun_with="--steps 16" if live else None)


def unrun_parts(outcome: Outcome) -> list[Unrun]:
    """The largest first."""
    parts: dict[str, Unrun] = {}
    for side in SIDES:
        files = outcome.traces.of(side).manifest.description.files
        # A side names no layer of a tower that it runs without showing it.
        ran = {path.rpartition(".")[2] for path in outcome.evidence.towers.spans.get(side, ())}
        parts |= {
            part.name: part for part in (files.unrun if files else ()) if not ran & {*part.name.split(".")}
        }
    return sorted(parts.values(), key=lambda part: -part.share)


def unshown_towers(outcome: Outcome) -> Iterator[str]:
    """Clauses on each side's towers of which no tensor was seen."""
    spans, passes = outcome.evidence.towers.spans, outcome.passes
    has_media = any(prompt.media for prompt in passes.prompts)
    for side in SIDES:
        described = outcome.traces.of(side).manifest.description
        if side in spans:
            yield f"{side.upper()} shows nothing inside {' and '.join(spans[side])}, so only their result was checked"
        elif described.tower_format and not described.files and not has_media:
            yield f"{side.upper()}'s vision tower never ran"
        if side in spans and passes.own_ids(side) is None:
            yield f"{side.upper()} was given the other side's ids round the image, so its own were not compared"


def without_template(outcome: Outcome) -> Letter | None:
    """A side that has a tokenizer, and could not make ids of a chat."""
    passes = outcome.passes
    for side in SIDES if any(prompt.messages is not None for prompt in passes.prompts) else ():
        outputs = outcome.traces.of(side).manifest.outputs
        takes_ids = side in outcome.evidence.towers.spans  # for its images, whatever its template
        if passes.own_ids(side) is None and outputs[0][0].text is not None and not takes_ids:
            return side
    return None


def _templates(outcome: Outcome, differences: Sequence[Difference]) -> Iterator[Note]:
    if side := without_template(outcome):
        message = (
            f"{side.upper()} has no chat template that takes this chat, so it ran on the other side's ids."
        )
        yield Note(kind="template", message=message)
    elif not any(fault.finding.stage == "tokens" for fault in outcome.faults):
        for found in (found for found in differences if found.key == "chat_template"):
            what = "The sides' chat templates differ"
            if found.a is None or found.b is None:
                what = f"Only {'B' if found.a is None else 'A'} has a chat template"
            yield Note(kind="template", message=f"{what}, which these prompts did not bring out.")


def _unreached(differences: Sequence[Difference]) -> Iterator[Note]:
    names = {"eos_token_id": "stop tokens"}
    values = [
        f"{names.get(found.key, found.key)} (A {shown_value(found.a)}, B {shown_value(found.b)})"
        for found in differences
        if found.key not in ("chat_template", "decoder")
    ]
    if any(found.key == "decoder" for found in differences):
        values.append("how their tokenizers make text")
    if values:
        yield Note(
            kind="generation", message=f"This run did not reach the sides' difference in {listed(values, 6)}."
        )


def _disobeyed(outcome: Outcome) -> Iterator[Note]:
    a, b = outcome.passes.a.description, outcome.passes.b.description
    sides: Sequence[Letter] = ("b",) if outcome.passes.alone else SIDES
    for side in sides:
        files, said = standard_for(side, a, b), (a if side == "a" else b).generation
        asked = files.generation if files else {}
        if keys := [key for key in asked if (said or {}).get(key) != asked[key]]:
            verb = "is not known to obey" if said is None else "does not obey"
            message = f"{side.upper()} {verb} the model's generation config, which sets {listed(keys, 6)}."
            yield Note(kind="generation", message=message)


def _loops(outcome: Outcome) -> Iterator[Note]:
    said = [outcome.passes.source(side).description.generation or {} for side in SIDES]
    if keys := [key for key in ("num_beams", *LOOPS) if any(key in own for own in said)]:
        yield Note(
            kind="generation", message=f"The run was greedy, a token at a time, without {', '.join(keys)}."
        )
