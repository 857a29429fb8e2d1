"""One comparison of a model with no decoder: a few requests at a time, each in one pass."""

from __future__ import annotations

from bisect_cli.case.types import Case
from bisect_cli.errors import refused
from bisect_cli.explain import witness
from bisect_cli.explain.encoder_outcome import EncoderOutcome
from bisect_cli.explain.encoder_outputs import swapped_labels
from bisect_cli.explain.encoder_survey import EncoderSurvey
from bisect_cli.explain.findings import tokenizer_faults
from bisect_cli.explain.towers import with_tower_faults
from bisect_cli.judge.encoders import decide_for_encoders
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.outputs import kl_limit
from bisect_cli.judge.verdict import Demands
from bisect_cli.recording.passes import Passes
from bisect_cli.recording.sources import Sources
from bisect_cli.report.build.encoders import write_encoder_report
from bisect_cli.report.model import Report
from bisect_hooks.core.names import matches

AT_ONCE, ROWS_AT_ONCE = 8, 2048  # requests and tokens in one pass


def compare_encoders(sources: Sources, passes: Passes, case: Case) -> Report:
    options = case.options
    if "text" in (passes.a.description.gives, passes.b.description.gives):
        raise refused(
            "A and B are different models: one has a decoder, and the other has none. "
            "Compare two configurations or conversions of one model."
        )
    survey, done = EncoderSurvey(sources, passes, options), 0
    for work in passes.all.split(AT_ONCE, ROWS_AT_ONCE):
        passes.progress("Checking the layers", done / len(passes.all.lines))
        survey.examine(passes.part(work))
        done += len(work.lines)
    referee, ran, evidence = survey.referee, survey.ran, survey.evidence
    assert referee is not None and ran is not None

    passes.progress("Testing causes", None)
    faults = with_tower_faults(tokenizer_faults(passes, options), evidence, passes)
    if not matches(options.ignore, None, "labels"):
        faults += swapped_labels(*ran)
    faults, shared, doubts = witness.review(
        faults, Evidence(towers=evidence), passes, referee, bool(options.referee)
    )
    demands = Demands(
        requests=len(passes.all.lines),
        layers=0,
        max_kl=kl_limit(options.max_kl),
        ignore=options.ignore,
        require=options.require,
    )
    decision = decide_for_encoders(faults, evidence, survey.results.values(), survey.unlike_inputs, demands)
    warnings = survey.warnings + doubts
    return write_encoder_report(
        EncoderOutcome(
            case, passes, ran, referee, evidence, survey.results, faults, decision, shared, warnings
        )
    )
