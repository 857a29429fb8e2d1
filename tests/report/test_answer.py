import pytest

from bisect_cli.report.model import Report
from bisect_cli.report.views import answer, source
from tests.report.samples import WORDS, culprit_line, finding, overflow, request


def said(report, label):
    return [line for s in answer.under_headline(report) if s.label == label for line in s.lines + s.code]


@pytest.mark.parametrize(
    ("requests", "effect"),
    [
        ([request(b=[*WORDS[:4], " a"])], "B answers differently after 4 tokens"),
        ([request()], "B has a fault, though both give the same 16 tokens"),
        ([request(), request(b=[" No"]), request()], "B answers differently in 1 of 3 requests"),
        ([request(), request()], "B has a fault, though all 2 requests get the same tokens"),
        ([request(a=[], b=[])], "B has a fault"),
    ],
)
def test_the_headline_says_what_the_fault_does_to_the_output(requests, effect):
    assert answer.headline(overflow(requests=requests)) == f"DIVERGES: {effect}"


def test_a_side_is_not_blamed_unless_it_was_shown_to_be_wrong():
    report = overflow(first=finding(side=None), requests=[request()])
    assert answer.headline(report).startswith("DIVERGES: the sides differ inside")
    assert "which side is wrong is not known" in said(report, "Where")


@pytest.mark.parametrize("rest", ["; A is the wrong side", ". Both sides share a fault at layer 1, q"])
def test_what_the_summary_says_beyond_the_place_stays_in_the_headline(rest):
    report = overflow(summary=overflow().summary + rest)
    assert answer.headline(report) == f"DIVERGES: B answers differently from the first token{rest}"


def test_a_summary_in_other_words_is_the_headline_whole():
    summary = "DIVERGES at step 3: the logits agree, but the sampling does not"
    assert answer.headline(overflow(summary=summary)) == summary


def test_a_failures_headline_starts_with_its_verdict():
    assert answer.headline(Report(verdict="inconclusive", summary="B hung.")) == "NO VERDICT: B hung."


def test_a_cause_is_called_confirmed_only_if_every_run_confirmed_it():
    trials = [
        {"kind": "heal", "confirmed": False, "message": "B is still off."},
        {"kind": "carry", "confirmed": True, "message": "A answers as B."},
    ]
    report = overflow(confirmation=trials)
    assert "Confirmed" not in said(report, "Why")[0] and said(report, "Unconfirmed") == ["B is still off."]
    assert "Confirmed" not in said(overflow(confirmation=[]), "Why")[0]


@pytest.mark.parametrize("tensor", ["recurrent_state", "linear_attn.norm:input"])
def test_any_tensor_and_kind_of_cause_is_named(tensor):
    first = finding(tensor=tensor, stage="decode", step=2, position=6, module="model.layers.3.linear_attn")
    report = overflow(first=first, causes=[{"kind": "state", "evidence": "it is stale."}])
    assert (
        said(report, "Where")[0]
        == f'layer 3, {tensor} (model.layers.3.linear_attn), token 6 "The", decode step 2'
    )
    assert said(report, "Why") == ["state: it is stale. Confirmed."] and said(report, "Try")


def test_the_lines_that_only_one_release_has_are_marked():
    a, b = source.releases(overflow(first=finding(line=culprit_line())))
    assert a.code == ["> 65  x = x.float()", "  66  variance = x.pow(2).mean(-1)"]
    assert b.code == ["  66  variance = x.pow(2).mean(-1)"]


def test_sides_of_one_engine_and_format_are_labelled_with_what_differs():
    side = {"loaded": {"engine": "torch", "dtype": "float32"}}

    def labels(**difference):
        report = overflow(sides={"a": side, "b": side}, differences=[difference])
        return [answer.side_label(report, letter) for letter in "AB"]

    assert labels(kind="version", key="jax", a="0.9", b="0.10") == ["jax 0.9", "jax 0.10"]
    assert labels(kind="setting", key="cache", b="static") == ["torch, float32", "cache=static"]
    assert labels(kind="setting", key="model", a="/long" * 9, b="/b") == ["torch, float32"] * 2


@pytest.mark.parametrize(("b", "effect"), [("4.9", "B gives another score"), ("8.6", "B has a fault")])
def test_a_rerankers_headline_says_whether_the_score_changes(b, effect):
    requests = [{"a": {"text": "score 8.6"}, "b": {"text": f"score {b}"}}]
    assert answer.headline(overflow(output="score", requests=requests, impact={})) == f"DIVERGES: {effect}"


@pytest.mark.parametrize(("number", "batch", "padded"), [(0, "x", True), (1, "x", False), (0, None, False)])
def test_an_encoders_fault_with_no_cause_points_at_padding_only_where_there_was_some(number, batch, padded):
    requests = [{"token_ids": ids, "batch": batch} for ids in ([5], [5, 6])]
    report = overflow(output="score", first=finding(request=number), causes=[], requests=requests)
    assert ("padded" in said(report, "Try")[0]) == padded


@pytest.mark.parametrize(("engine", "named"), [("onnx", True), ("jax", False)])
def test_an_exported_graphs_node_is_named_beside_the_module(engine, named):
    first = finding(module="encoder.layer.2.output", names={"b": "/layer.2/Add"})
    report = overflow(first=first, sides={"b": {"settings": {"engine": engine}}})
    assert ("in the graph: /layer.2/Add" in said(report, "Where")) == named
