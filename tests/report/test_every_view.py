"""What holds for the terminal, Markdown and HTML alike."""

import contextlib
import re
import types
import typing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from bisect_cli.errors import CaseError
from bisect_cli.report.model import Report
from bisect_cli.report.text import plain
from bisect_cli.report.views.drill import print_drill
from bisect_cli.report.views.html import to_html
from bisect_cli.report.views.json_file import parse_report, to_json
from bisect_cli.report.views.markdown import to_markdown
from bisect_cli.report.views.terminal import print_report
from tests.report.samples import HOSTILE, agreement, culprit_line, drawn, finding, masked_search, overflow

LEAVES = {
    int: [0, 0, 1, 2, 3, -1, -7, 10**30],
    float: [0.0, 1.0, -2.5, 1e-320, 1e308, float("nan")],
    str: ["", " ", "q", "q", "巴\u0301", "\udc80", HOSTILE],
    bool: [False, True],
    type(None): [None],
    typing.Any: [None, 1, "x", [1.5, {"a": None}]],
}


def anything(kind, random):
    """A value of a type in the report model, with no regard for how its fields belong together."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return random.choice(inner)
    if origin is typing.Annotated:
        return anything(inner[0], random)
    if origin in (typing.Union, types.UnionType):
        return anything(inner[0] if random.random() < 0.7 else random.choice(inner), random)
    if origin is list:
        return [anything(inner[0], random) for _ in range(random.randrange(4))]
    if origin is tuple:
        return [anything(item, random) for item in inner]
    if origin is dict:
        return {
            random.choice(["", "b", HOSTILE]): anything(inner[1], random) for _ in range(random.randrange(3))
        }
    if issubclass(kind, BaseModel):
        return {name: anything(field.annotation, random) for name, field in kind.model_fields.items()}
    return random.choice(LEAVES[kind])


@settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.randoms(use_true_random=True), st.sampled_from([1, 40, 100]), st.sampled_from(["ascii", "utf-8"]))
def test_any_report_that_validates_is_drawn_with_nothing_that_steers_a_terminal(random, width, encoding):
    report = Report.model_validate(anything(Report, random))
    assert parse_report(to_json(report).encode(), "report").verdict == report.verdict
    views = [drawn(print_report, report, width=width, encoding=encoding, verbose=True), to_markdown(report)]
    views.append(drawn(print_report, report, width=width, encoding=encoding))
    for layer, tensor in [(None, None), (0, None), (None, "q"), (0, "q")]:
        with contextlib.suppress(CaseError):
            views.append(drawn(print_drill, report, layer, tensor, width=width, encoding=encoding))
    views.append(to_html(report).partition("<script")[0])
    assert all(plain(line) == line for view in views for line in view.split("\n"))


@pytest.mark.parametrize(
    "view", [lambda report: drawn(print_report, report, verbose=True), to_markdown, to_html]
)
def test_every_part_of_a_report_is_drawn(view):
    parts = {
        "rerun": "gone",
        "plan": {"passes": 3, "memory_bytes": 2_500_000_000, "sentences": ["A is cached."]},
        "warnings": [{"kind": "flaky", "message": "B is flaky."}],
        "coverage": {"compared": 9, "rows": [(0, 3), (511, 511)], "unpaired": {"b": ["fused_qkv"]}},
        "impact": {
            "kl": 0.25,
            "top1_agreement": 0.75,
            "costs": [{"layer": 2, "tensor": "up", "format": "int4", "error": 0.12}],
        },
        "confirmation": [{"kind": "carry", "confirmed": False, "message": "A keeps its answer."}],
    }
    text = " ".join(view(Report.model_validate(masked_search().model_dump() | parts)).split())
    facts = [
        "fault is gone",
        "3 passes, about 2.5 GB of memory",
        "A is cached.",
        "B is flaky.",
        "positions 0-3, 511",
    ]
    facts += ["fused_qkv", "75% of steps", "layer 2 up 0.12 (int4)", "Unconfirmed", "2.1x room in float16"]
    facts += ["good at 4.42.4, bad at 4.42.3", "14 runs", "One trial did not repeat.", "5 slots of padding"]
    assert [fact for fact in facts if fact not in text] == []


def page_text(report):
    return re.sub("<[^>]*>", "", to_html(report.model_copy(update={"map": None})).partition("</style>")[2])


@pytest.mark.parametrize("view", [lambda report: drawn(print_report, report), to_markdown, page_text])
def test_every_view_answers_before_it_shows_the_outputs_and_then_gives_both_releases(view):
    first = finding(module="model.layers.3.input_layernorm", line=culprit_line())
    versions = [{"kind": "version", "key": "transformers", "a": "4.42.4", "b": "4.42.3"}]
    text = view(overflow(first=first, differences=versions))
    marks = [
        "DIVERGES: B answers differently from the first token",
        "layer 3, attn_norm (model.layers.3.input_layernorm)",
        "overflow: the input",
        "modeling_llama.py:66",
        "   variance = x.pow(2).mean(-1)",
        "modeling_llama.py:67",
        "   x = x * rsqrt(variance)",
        "-b norm_dtype=float32",
        " x16",
        "transformers 4.42.4, ",
        " 65  x = x.float()",
        "transformers 4.42.3, ",
    ]
    places = [text.index(mark) for mark in marks]
    assert places == sorted(places)


@pytest.mark.parametrize("view", [lambda report: drawn(print_report, report), to_markdown, page_text])
def test_an_agreement_on_log_probabilities_says_that_no_layer_was_checked(view):
    text = view(agreement(coverage={"depth": "logprobs", "compared": 1}))
    assert "no layer, only the log-probabilities, over 16 steps" in text
    assert "never left the window" in text


def test_plain_spells_out_controls_and_leaves_other_text_alone():
    assert plain("a\x1b[0m\x9b\r\n\u202e\u200b\udc80") == r"a\x1b[0m\x9b\r\n\u202e\u200b\udc80"
    assert plain("C:\\modèle 巴黎\u00a0🙂") == "C:\\modèle 巴黎\u00a0🙂"
