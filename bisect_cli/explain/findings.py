"""From the evidence to the list of independent faults, each with its causes and its names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bisect_cli.case.types import Options
from bisect_cli.explain.differences import differences
from bisect_cli.explain.drafts import with_leftovers
from bisect_cli.explain.survey import Survey
from bisect_cli.judge.causes import explain
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.not_finite import lost_on_both
from bisect_cli.judge.ranks import is_dispute, rank_at_fault
from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.results import Finding, Names
from bisect_cli.judge.tokens import probe_fault, token_fault
from bisect_cli.recording.passes import Passes
from bisect_cli.recording.texts import PROBE
from bisect_cli.referee.interface import Referee
from bisect_hooks.core.names import label, matches
from bisect_hooks.core.spec import Spec

MOST_EXPLAINED = 8  # testing causes costs replays, and a ruined model has dozens of findings
_TWINS = {"k_rope": "q_rope", "v_cache": "k_cache"}  # one piece of code makes both


def conclude(
    evidence: Evidence,
    pairs: Sequence[Pair],
    passes: Passes,
    referee: Referee,
    options: Options,
    survey: Survey,
) -> list[Fault]:
    faults = _in_layers(evidence) or _in_outputs(pairs, evidence, survey)
    if in_tokens := tokenizer_faults(passes, options):  # another tokenizer accounts for another text
        faults = in_tokens + [fault for fault in faults if fault.finding.tensor != "text"]
    faults = sorted(faults, key=lambda fault: fault.order)

    passes.progress("Testing causes", None)
    by_request = {sides.b.line.number: sides for sides in pairs}
    spec = passes.a.description.spec or passes.b.description.spec
    differing = [] if passes.alone else differences(passes.a, passes.b, alone=False)
    concluded = []
    for index, (fault, twin) in enumerate(_with_twins(faults)):
        found = explain(fault, differing) if index < MOST_EXPLAINED else fault.finding
        sides = by_request.get(found.request)
        if sides and found.tensor == "logits" and fault.context:
            found = _with_stray_logit(found, survey.stray_logit(sides, evidence))
        found = with_leftovers(found, sides)
        found = found.model_copy(update={"group": _group(found.layers, spec, twin)})
        if sides:
            rank = rank_at_fault(fault, sides.of(found.side))
            found = found.model_copy(update={"rank": rank})
        concluded.append(replace(fault, finding=_named(_with_module(found, sides, referee), sides)))
    return concluded


def token_faults(passes: Passes, options: Options) -> list[Finding]:
    """One for each request that the sides tokenize differently."""
    if matches(options.ignore, None, "tokens"):
        return []
    both = zip(passes.own_ids("a") or (), passes.own_ids("b") or ())
    return [found for number, (a, b) in enumerate(both) if (found := token_fault(number, a, b))]


def tokenizer_faults(passes: Passes, options: Options) -> list[Fault]:
    if matches(options.ignore, None, "tokens") or None in (passes.own_ids("a"), passes.own_ids("b")):
        return []
    if in_prompts := token_faults(passes, options):
        return [Fault(in_prompts[0])]
    # A conversion brings its own copy of the tokenizer, which one prompt tests too little.
    sides = passes.a, passes.b
    files = {str(side.settings.get("tokenizer", side.settings.get("model"))) for side in sides}
    written = any(prompt.text or prompt.messages for prompt in passes.prompts)
    if len(files) == 1 or not all(side.live for side in sides) or not written:
        return []
    first, second = (side.runner.encode([PROBE])[0] for side in sides)
    found = probe_fault(first, second, passes.a.runner.pieces(first), passes.b.runner.pieces(second))
    return [Fault(found)] if found else []


def _in_layers(evidence: Evidence) -> list[Fault]:
    """Without those that only follow from an earlier one."""
    faults = evidence.faults.ordered() or evidence.unexplained_drift.ordered()[:1]
    if faults and faults[0].finding.method == "drift":
        faults = faults[:1]  # all after it has drifted too
    if faults and is_dispute(faults[0]):
        faults = [fault for fault in faults if fault.finding.method != "drift"]
    # Zero times NaN is NaN, so one lost value spoils even the rows that attention masks it from.
    kept, lost_before = [], False
    for fault in faults:
        is_lost = fault.finding.error is None and fault.finding.stage != "weights"
        if not (is_lost and lost_before and fault.finding.tensor == "attn"):
            kept.append(fault)
        lost_before = lost_before or is_lost
    return kept


def _in_outputs(pairs: Sequence[Pair], evidence: Evidence, survey: Survey) -> list[Fault]:
    """No operation is at fault, but the logits or what is done with them may be."""
    for sides in pairs:
        if lost := lost_on_both(sides):
            # Where a referee saw the same place fail on both sides, its cause can be tested.
            alike = (fault for fault in evidence.shared.ordered() if fault.order == lost.order)
            return [replace(lost, context=next((fault.context for fault in alike), None))]
        if found := survey.stray_logit(sides, evidence):
            return [Fault(found)]
    faults = [Fault(answer.fault) for answer in survey.answers.values() if answer.fault]
    return sorted(faults, key=lambda fault: fault.order)[:1]


def _with_stray_logit(found: Finding, stray: Finding | None) -> Finding:
    """A cause that reproduces the whole row to within its norm's allowance may still leave one logit wrong."""
    if stray is None or stray.step > found.step or found.stage == "weights":
        return found
    others = [cause for cause in found.causes if cause.kind not in ("precision", "quantization")]
    return found.model_copy(update={"causes": others or stray.causes, "shape": None})


def _with_twins(faults: Sequence[Fault]) -> list[tuple[Fault, str | None]]:
    kept: dict[tuple[object, ...], tuple[Fault, str | None]] = {}
    for fault in faults:
        found = fault.finding
        key = (
            found.stage == "weights",
            found.side == "a",
            _TWINS.get(found.tensor, found.tensor),
            *found.layers,
        )
        key += (found.stage,) if found.stage in ("tokens", "sampling") else ()
        kept[key] = (kept[key][0], found.tensor) if key in kept else (fault, None)
    return list(kept.values())


def _group(layers: Sequence[int], spec: Spec | None, twin: str | None) -> str | None:
    kinds = {}
    if spec and len(layers) > 1:
        everywhere = list(enumerate(spec.layers))
        kinds = {
            "all layers": [index for index, _ in everywhere],
            "all sliding-window layers": [index for index, layer in everywhere if layer.window],
            "all global layers": [index for index, layer in everywhere if not layer.window],
            "all expert layers": [index for index, layer in everywhere if layer.experts],
        }
    words = next((name for name, members in kinds.items() if members == list(layers)), None)
    if twin is None:
        return words
    noun = "layers" if len(layers) > 1 else "layer"
    words = words or f"{noun} {', '.join(map(str, layers))}"
    return f"{words}, and {twin} too"


def _with_module(found: Finding, sides: Pair | None, referee: Referee) -> Finding:
    """A side that runs transformers knows best what its modules are called."""
    if found.stage in ("tokens", "sampling"):
        return found
    module = found.module or referee.module_of(found.layer, found.tensor)
    if sides is not None and (module is None or found.stage != "weights"):
        blamed = sides.of(found.side).description
        origin = blamed.origins.get(label(found.layer, found.tensor))
        if origin and origin.module and (module is None or not blamed.every_module):
            module = origin.module
    return found.model_copy(update={"module": module})


def _named(found: Finding, sides: Pair | None) -> Finding:
    if sides is None or found.stage == "tokens":
        return found
    origins = {
        k: side.description.origins.get(label(found.layer, found.tensor))
        for k, side in (("a", sides.a), ("b", sides.b))
    }
    names = Names(**{side: origin.name for side, origin in origins.items() if origin})
    return found.model_copy(
        update={
            "names": found.names if found.stage == "weights" else names,
            "sources": Names(**{side: origin.source for side, origin in origins.items() if origin}),
            "token": None if found.position is None else _piece(sides, found.position),
        }
    )


def _piece(sides: Pair, position: int) -> str | None:
    step = position - len(sides.b.line.prompt)
    for side in (sides.a, sides.b):
        output = side.choices.output
        if step < 0 and position < len(output.prompt_pieces):
            return output.prompt_pieces[position]
        if 0 <= step < len(output.pieces) and output.tokens[step] == side.tokens[position]:
            return output.pieces[step]
    return None
