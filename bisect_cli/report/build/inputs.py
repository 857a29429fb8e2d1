"""The report of sides whose processors differ. Their models get other inputs, so only their answers are shown."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bisect_cli.errors import NoVerdict
from bisect_cli.explain.differences import differences
from bisect_cli.explain.inputs import PLACEHOLDERS, STAGE, Inputs
from bisect_cli.judge.answers import answer_of
from bisect_cli.judge.encoders import result_of
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.results import SIDES, Finding, Letter, Note
from bisect_cli.recording.passes import Passes, unforced
from bisect_cli.report.build.encoders import in_words
from bisect_cli.report.build.parts import generation_of, hardware, side_report, unused_fields
from bisect_cli.report.model import Generation, Impact, Report, RequestReport, Sides
from bisect_hooks.core.recording import Job
from bisect_hooks.core.towers import OUTPUT, tower_site
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import UNWATCHED, Description


def inputs_report(passes: Passes, inputs: Inputs) -> Report:
    findings = [fault.finding for fault in inputs.faults]
    first, warnings = findings[0], list(inputs.notes)
    line = passes.all.lines[first.request]
    part = passes.part(passes.all.around([line]))
    own = [_on_its_own(part, side, warnings) for side in SIDES]
    # As described after the run: a model with no decoder shows only then what it gives.
    model = next((trace.manifest.description for trace in own if trace), passes.a.description)
    said, impact = _texts(part, line, own) if model.gives == "text" else _outputs(model, line, own)
    requests = [
        RequestReport(token_ids=list(passes.all.prompt_of(each)), files=prompt.file_names)
        for each, prompt in zip(passes.all.lines, passes.prompts)
    ]
    requests[line.number] = requests[line.number].model_copy(update=dict(zip(SIDES, said)))
    return Report(
        verdict="diverge",
        summary=_summary(first, len(requests) > 1),
        first=first,
        causes=first.causes,
        findings=findings,
        impact=impact,
        output=model.gives,
        not_checked=[
            Note(
                kind=STAGE,
                message="The models' weights and layers were not compared, as their inputs differ. Mend that first.",
            ),
            *unused_fields(passes.prompts),
        ],
        warnings=warnings,
        differences=differences(passes.a, passes.b, passes.alone),
        sides=Sides(a=side_report(passes.a), b=side_report(passes.b)),
        requests=requests,
        hardware=hardware(),
    )


def _summary(first: Finding, several: bool) -> str:
    what = "numbers of placeholder tokens" if first.tensor == PLACEHOLDERS else first.tensor
    where = f", in request {first.request}" if several else ""
    return f"DIVERGES before the model{where}: the sides' processors make different {what}"


def _on_its_own(passes: Passes, side: Letter, warnings: list[Note]) -> Trace | None:
    """A model may well fail on what a wrong processor makes, and the finding stands without its answer."""
    passes.progress(f"Running {side.upper()} on its own", None)
    try:
        return passes.source(side).record(Job(unforced(passes.work, passes.own_ids(side)), UNWATCHED))
    except NoVerdict as error:
        warnings.append(Note(kind=STAGE, message=f"{side.upper()} gave no answer on its own inputs. {error}"))
        return None


def _texts(passes: Passes, line: Line, own: Sequence[Trace | None]) -> tuple[list[Generation], Impact]:
    a, b = (_generation(trace, line) if trace else Generation() for trace in own)
    if None in own or a.token_ids != b.token_ids:
        return [a, b], Impact()
    answers = [
        answer_of(sides, (), cache_free=False) for sides in passes.pairs(passes.record_logits(), [line])
    ]
    divergences = [value for answer in answers for value in answer.kl.values()]
    same = [answer.a.tokens[step] == answer.b.tokens[step] for answer in answers for step in answer.kl]
    impact = Impact(kl=float(np.mean(divergences)), top1_agreement=float(np.mean(same))) if same else Impact()
    return [a, b], impact


def _generation(trace: Trace, line: Line) -> Generation:
    prompt = trace.request(line.request).prompts[line.sequence]
    return generation_of(trace.output(line.request, line.sequence), prompt)


def _outputs(model: Description, line: Line, own: Sequence[Trace | None]) -> tuple[list[Generation], Impact]:
    """Of a model with no decoder."""
    site = tower_site(line.request, line.sequence, OUTPUT)
    a, b = (trace.read(site) if trace else None for trace in own)
    said = [Generation(text=in_words(rows.values[0], model) if rows else None) for rows in (a, b)]
    if a is None or b is None or a.values.shape != b.values.shape:
        return said, Impact()
    result = result_of(model.gives, a.values, b.values)
    return said, Impact(kl=result.kl, top1_agreement=result.same_label, cosine=result.cosine)
