"""The verdict in one sentence."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from bisect_cli.case.values import suggestion
from bisect_cli.explain.encoder_outcome import EncoderOutcome
from bisect_cli.explain.inputs import RESAMPLED
from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.results import Cause, Finding
from bisect_cli.judge.verdict import Gap
from bisect_cli.referee.examine import plain_rule
from bisect_cli.report.build.left_out import unrun_parts, unshown_towers, without_template
from bisect_cli.report.text import at_tensor, listed, place, tensor_or_weight
from bisect_cli.runs import as_rows_option
from bisect_hooks.core.types import Unrun


def summary(outcome: Outcome) -> str:
    decision = outcome.decision
    if outcome.faults:
        return diverges(outcome.faults[0].finding, len(outcome.passes.all.lines) > 1)
    if decision.verdict == "diverge":
        found = "" if decision.rounding and was_replayed(outcome) else " found"
        why = f"KL {decision.kl:.3g} is above the limit of {decision.max_kl:.3g}"
        return f"DIVERGES with no faulty operation{found}: {why}"
    if decision.gap:
        return f"NO VERDICT: no fault was found, but {gap_in_words(decision.gap, outcome.evidence)}"
    return _agrees(outcome)


def shared_fault(outcome: Outcome) -> Finding | None:
    return outcome.shared if outcome.shared and outcome.shared.side != "a" else None


def rounding_cause(outcome: Outcome) -> Cause | None:
    kind, kl = outcome.decision.rounding, outcome.decision.kl
    if kind is None:
        return None
    evidence = (
        f"Every operation is as exact as its format allows, yet the KL between the sides is {kl:.3g} nats."
    )
    if not was_replayed(outcome):
        evidence = (
            f"No tensor is past its limit, yet the KL between the sides is {kl:.3g} nats. "
            "No operation was recomputed, so a small fault is not ruled out."
        )
    advice = "Use a wider format, or raise --max-kl."
    if dearest := max((c for c in outcome.evidence.costs if c.kl), key=lambda c: c.kl or 0, default=None):
        where = place(dearest.layer, dearest.tensor)
        advice = f"Leave the costliest weights unquantised, beginning with {where}; or raise --max-kl."
    if found := outcome.costliest:
        several = len(outcome.passes.all.lines) > 1
        whose = f"request {found.request}'s KL" if several else "the KL"
        before = "infinity" if found.kl_before is None else f"{found.kl_before:.3g}"
        evidence += (
            f" Rounding costs most in {found.side.upper()}'s {found.module}: "
            f"with that alone in float32, {whose} goes from {before} to {found.kl:.2g}."
        )
        kept = outcome.passes.source(found.side).settings.get("keep_float32")
        value = f"{kept},{found.module}" if kept else found.module
        advice = f"Keep it in float32, with -{found.side} {shlex.quote(f'keep_float32={value}')}; or raise --max-kl."
    return Cause(kind=kind, evidence=evidence, advice=advice)


def was_replayed(outcome: Outcome | EncoderOutcome) -> bool:
    return outcome.referee.name is not None and not plain_rule(outcome.case.options)


def agreement(outcome: Outcome | EncoderOutcome, who: str, caveats: Sequence[str]) -> str:
    """`who` are the two things that agree."""
    how = "differ only by rounding" if was_replayed(outcome) else "show no jump in error"
    if plain_rule(outcome.case.options):
        how = "are within the given tolerance"
    if outcome.decision.ignored:
        how += ", apart from what is ignored"
    if caveats:
        return f"AGREES, but {'; and '.join(caveats)}. Otherwise {who} {how}"
    return f"AGREES: {who} {how}"


def _agrees(outcome: Outcome) -> str:
    # As described after the run: some engines learn their format only from the tensors that they see.
    ran = (trace.manifest.description for trace in (outcome.traces.a, outcome.traces.b))
    a, b = (f"{description.engine} in {description.dtype}" for description in ran)
    who = f"{b}'s cached decode and {a}'s cache-free pass" if outcome.passes.alone else f"A ({a}) and B ({b})"
    return agreement(outcome, who, list(_caveats(outcome)))


def _caveats(outcome: Outcome) -> Iterator[str]:
    """What someone who reads only the headline must not miss."""
    if found := shared_fault(outcome):
        who = "this configuration makes an error" if outcome.passes.alone else "A and B make the same error"
        yield f"{who}, compared with {outcome.referee.name or 'what was written'}, first at {tensor_or_weight(found)}"
    if parts := unrun_parts(outcome):
        yield f"{share_of_model(parts)} never ran"
    yield from unshown_towers(outcome)
    if any(note.kind == RESAMPLED for note in outcome.warnings):
        yield "the sides resize the image in different ways"
    if side := without_template(outcome):
        yield f"{side.upper()} could not apply a chat template, and was given the other side's ids"


def share_of_model(parts: Sequence[Unrun]) -> str:
    share = sum(part.share for part in parts)
    amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
    return f"{amount} of the model ({listed([part.name for part in parts], 4)})"


def gap_in_words(gap: Gap, evidence: Evidence) -> str:
    what = "the logits" if gap.layer is None else f"layer {gap.layer}'s output"
    advice = f"Record `{gap.tensor}`, or map the engine's own name for it with `names`."
    match gap.kind:
        case "prompts":
            return "the sides ran different prompts. Record the second with --follow."
        case "rows":
            return (
                f"the sides seem to part at position {min(gap.rows):,}, which was not recorded in full. "
                f"Record the sides with --rows {as_rows_option(gap.rows)}."
            )
        case "absent":
            return f"{str(gap.side).upper()} has no tensor that is named as {what}. {advice}"
        case "incomparable":
            return f"at some step {what} could not be compared: absent, of another width, or not finite. {advice}"
        case "encoder":
            return f"the model's output depends on its encoder ({gap.tensor}), which was never run."
        case "inputs":
            return (
                f"the outputs differ, and the models were not given the same {gap.tensor}. "
                "Give both sides one tokenizer and processor, or add --ignore inputs."
            )
        case "towers":
            return "the sides have no tensor of their encoders or towers in common. Name a checkpoint with --referee."
        case "tiles":
            return (
                f"the sides seem to part in tile {min(gap.rows)} of the image. Record them with --rows all."
            )
        case "unsteady":
            return f"request {gap.request} failed once, and passed when it was run again. Look for a race."
        case "all ignored":
            return "--ignore leaves no tensor to judge. Name fewer."
        case "unknown pattern":
            known = [*evidence.compared.values(), *evidence.unpaired.values()]
            hint = suggestion(gap.tensor, sorted({tensor for sites in known for _, tensor in sites}))
            return f"neither side has a tensor for --require {gap.tensor}.{hint or ' Check the hooks.'}"
        case "required":
            return f"--require {gap.tensor} asks for tensors that were not compared, or are ignored."


def diverges(first: Finding, several: bool) -> str:
    request = f"request {first.request}, " if several else ""
    side = {"a": "; A is the wrong side", "both": "; both sides are wrong"}.get(first.side or "", "")
    if first.stage == "tokens":
        where = "on a built-in text" if first.position is None else f"at {request}position {first.position}"
        return f"DIVERGES {where}: the sides tokenize it differently"
    if first.stage == "sampling" and first.tensor == "text":
        where = f" in request {first.request}" if several else ""
        return f"DIVERGES{where}: the sides choose the same tokens, but make different text of them"
    if first.stage == "sampling" and first.tensor == "labels":
        return "DIVERGES: the sides have their labels in another order"
    if first.stage == "sampling":
        return f"DIVERGES at {request}step {first.step}: the logits agree, but the sampling does not{side}"
    return f"DIVERGES {at_tensor(first, several)}{side}"
