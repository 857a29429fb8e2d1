"""A search over a rule in place of engines."""

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.errors import NoVerdict
from bisect_cli.judge.results import Finding
from bisect_cli.report.model import Report, RequestReport
from bisect_cli.searching.axes import read_axes
from bisect_cli.searching.course import Course
from bisect_cli.searching.trials import Trials

PROMPT = Prompt(token_ids=tuple(range(100, 132)))


def fault(tensor="attn", layer=1, step=0, position=0, **more):
    stage = "decode" if step else "prefill"
    return Finding(
        stage=stage, step=step, layer=layer, tensor=tensor, position=position, method="replay", **more
    )


def ids_of(case):
    return [prompt.token_ids or tuple(range(prompt.length)) for prompt in case.prompts]


def searched(rule, a, b, prompts=(PROMPT,), ranges=(), engine="maxtext"):
    """`rule(settings, case)` gives True or findings for a fault, False for none, and None to refuse."""
    cases = []

    def compare(case, anew):
        cases.append((case, anew))
        found = rule(case.b.settings, case)
        if found is None:
            raise NoVerdict("Side B refused.", refused=True)
        findings = [fault()] if found is True else found or []
        return Report(
            verdict="diverge" if findings else "agree",
            first=findings[0] if findings else None,
            findings=findings,
            causes=findings[0].causes if findings else [],
            requests=[RequestReport(token_ids=ids) for ids in ids_of(case)],
        )

    case = Case(
        Side("a", {"engine": engine, **a}), Side("b", {"engine": engine, **b}), prompts, Options(steps=8)
    )
    course = Course(case, Trials(compare, lambda *_: None))
    report = course.run(read_axes(case, ranges))
    assert report.search.runs == len(cases)
    once = [case for case, anew in cases if not anew]
    assert all(case not in once[:number] for number, case in enumerate(once))
    return report.search, course.case


def boundaries(search):
    return {key: (boundary.good, boundary.bad) for key, boundary in search.settings.items()}


def notes(search):
    return [note.kind for note in search.notes]
