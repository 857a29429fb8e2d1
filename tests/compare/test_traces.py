"""Recordings as sides: with and without their model, whole and in part."""

import dataclasses
import itertools

import pytest

from bisect_cli.errors import CaseError
from bisect_cli.recording import watch
from bisect_hooks.core.manifest import UNWATCHED_FOLDER
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import UNWATCHED, Request, Watch
from bisect_hooks.engines.jax.engine import load

IDS, FORCED = (5, 17, 33, 9, 64, 21), ((7, 8, 9, 10),)
FAULT = ("name == 'layers.2.mlp_out'", "x * 1.2")


@pytest.fixture
def recorded(lab, tmp_path):
    names = itertools.count()

    def recorded(settings=None, watch=Watch(), ids=IDS, text=None, forced=FORCED, model_is_here=True):  # noqa: B008
        settings, folder = lab.side("b", settings or {}).settings, tmp_path / str(next(names))
        shown = settings if model_is_here else {"engine": "jax", "model": str(tmp_path / "elsewhere")}
        record(
            load(settings),
            Job((Request(0, (ids,), 4, forced, texts=(text,)),), watch, settings=shown),
            folder,
        )
        return folder

    return recorded


def test_a_trace_is_refereed_when_its_model_is_here(lab, recorded):
    report = lab.run(recorded(), recorded({"patch": lab.tap(FAULT)}), prompts=())
    assert (lab.place(report), report.first.method) == (("prefill", 2, "mlp_out", 0), "replay")


def test_without_the_model_drift_decides_and_the_report_says_so(lab, recorded):
    good, bad = (recorded(settings, model_is_here=False) for settings in ({}, {"patch": lab.tap(FAULT)}))
    report = lab.run(good, bad, prompts=())
    assert (lab.place(report), report.first.method, report.first.side) == (
        ("prefill", 2, "mlp_out", 0),
        "drift",
        None,
    )
    healthy = lab.run(good, recorded({"dtype": "bfloat16"}, model_is_here=False), prompts=())
    assert healthy.verdict == "agree"
    assert "replay" in [note.kind for note in healthy.not_checked]


def test_fused_operations_are_judged_as_one_span(lab, recorded):
    outputs = Watch(tensors=("out",))
    assert lab.run({}, recorded({"dtype": "bfloat16"}, outputs), prompts=()).verdict == "agree"
    assert lab.place(lab.run({}, recorded({"patch": lab.tap(FAULT)}, outputs), prompts=())) == (
        "prefill",
        2,
        "out",
        0,
    )


def test_a_row_that_cannot_be_replayed_for_want_of_keys_is_judged_by_drift(lab, recorded):
    in_decode = lab.tap((f"{FAULT[0]} and name.step == 2", "-x"))
    report = lab.run({}, recorded({"patch": in_decode}, Watch(tensors=("out",), positions=(0,))), prompts=())
    assert (lab.place(report), report.first.method) == (("decode", 2, "out", 7), "drift")


def test_a_side_with_no_layer_output_in_decode_gets_no_verdict(lab, recorded, tmp_path):
    whole, writer = Trace(recorded()), TraceWriter(tmp_path / "prefill-only")
    for site in whole.sites():
        if site.step == 0 or site.tensor == "logits":
            writer.add(whole.read(site))
    writer.finish(dataclasses.replace(whole.manifest))
    assert lab.run({}, tmp_path / "prefill-only", prompts=()).verdict == "inconclusive"


def test_traces_are_compared_only_up_to_their_first_different_token(lab, recorded):
    report = lab.run(recorded(), recorded(forced=((7, 99, 9, 10),)), prompts=())
    assert (report.verdict, len(report.requests[0].steps)) == ("agree", 2)
    assert "steps" in [note.kind for note in report.not_checked]


def test_other_ids_for_the_same_text_are_a_finding_and_another_prompt_is_a_mistake(lab, recorded):
    report = lab.run(recorded(text="Hi"), recorded(ids=IDS[:1] + IDS, text="Hi"), prompts=())
    assert (lab.place(report), report.causes[0].kind) == (("tokens", None, "tokens", 1), "tokenizer")
    for texts in (("Hi", "Ho"), (None, None)):
        with pytest.raises(CaseError, match="another prompt"):
            lab.run(recorded(text=texts[0]), recorded(ids=IDS[1:], text=texts[1]), prompts=())


@pytest.mark.parametrize("where", ["== 201", ">= 201"])
def test_a_scan_leads_to_the_exact_position_in_a_long_prompt(lab, monkeypatch, where):
    monkeypatch.setattr(watch, "VALUE_BUDGET", 0)
    fault = ("name == 'layers.2.mlp_out'", f"x * np.where(name.positions {where}, 1.01, 1)[..., None]")
    report = lab.run(
        b={"patch": lab.tap(fault)}, prompts=[tuple(3 + n * 7 % 120 for n in range(250))], steps=1
    )
    assert lab.place(report) == ("prefill", 2, "mlp_out", 201)
    assert sum(last + 1 - first for first, last in report.coverage.rows) < 100


@pytest.mark.parametrize("tensor", ["k", "v"])
def test_a_scan_sees_one_wrong_key_or_value_that_hardly_moves_the_output(lab, monkeypatch, tensor):
    monkeypatch.setattr(watch, "VALUE_BUDGET", 0)
    fault = (f"name == 'layers.3.{tensor}'", "x * np.where(name.positions == 201, 1.1, 1)[..., None]")
    b = {"dtype": "float16", "patch": lab.tap(fault)}
    report = lab.run(b=b, prompts=[tuple(3 + n * 7 % 120 for n in range(250))], steps=1)
    assert lab.place(report) == ("prefill", 3, tensor, 201)


def test_logits_alone_convict_only_when_they_are_far_off(lab, recorded):
    assert (
        lab.run({}, recorded({"quantize": "int8"}, Watch(tensors=())), prompts=()).verdict == "inconclusive"
    )
    ruined = recorded({"patch": lab.tap(("name == 'layers.2.out'", "-x"))}, Watch(tensors=()))
    assert lab.place(lab.run({}, ruined, prompts=())) == ("prefill", None, "logits", 5)


def test_a_jump_in_a_long_prompt_is_followed_up_or_leaves_no_verdict(lab, recorded, monkeypatch):
    monkeypatch.setattr(watch, "VALUE_BUDGET", 0)
    ids = tuple(3 + n * 7 % 120 for n in range(250))
    scan = watch.choose(load(lab.side("a", {}).settings).describe(), [Request(0, (ids,), 4)], "auto")
    spoilt = {"patch": lab.tap((FAULT[0], "x * np.where(name.positions == 201, 1.01, 1)[..., None]"))}
    good, bad = recorded({}, scan, ids), recorded(spoilt, scan, ids)
    assert lab.place(lab.run(good, spoilt, prompts=())) == ("prefill", 2, "mlp_out", 201)
    assert lab.run(good, {"dtype": "bfloat16"}, prompts=()).verdict == "agree"
    both_recorded = lab.run(good, bad, prompts=())
    assert both_recorded.verdict == "inconclusive"
    assert "--rows 201" in both_recorded.summary
    assert any("A's trace lacks rows" in n.message for n in lab.run(bad, {}, prompts=()).not_checked)


def test_a_side_whose_unwatched_run_differs_is_blamed_whichever_it_is(lab, recorded):
    good, changed = recorded(), recorded()
    recorded({"patch": lab.tap(FAULT)}, UNWATCHED).rename(changed / UNWATCHED_FOLDER)
    for sides, blamed in (((good, changed), "b"), ((changed, good), "a")):
        report = lab.run(*sides, prompts=())
        assert (report.verdict, report.first.side, report.warnings[0].kind) == ("diverge", blamed, "watching")
