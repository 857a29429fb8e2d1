"""A quick slice of the accuracy benchmark, and proof that its scoring can fail."""

from dataclasses import replace

import pytest

from benchmarks.accuracy import baselines, faults, rivals, subjects
from benchmarks.accuracy.context import Context, case, in_format, trusted
from benchmarks.accuracy.injection import Injection
from benchmarks.accuracy.local import LocalPool
from benchmarks.accuracy.run import run_suite, run_trial, score, twin_of
from benchmarks.accuracy.tables import markdown
from benchmarks.accuracy.trial import HEALTHY, Place, Result, Trial, fault_at
from bisect_cli.judge.results import Cause, Finding
from bisect_cli.report.model import Report

FAMILY = {"soft cap": "gemma2", "router top-k": "mixtral", "routed scale": "mixtral"}


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return Context(tmp_path_factory.mktemp("accuracy"), seed=7, size=0.1, hub=False)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BISECT_CLI_CACHE", str(tmp_path_factory.mktemp("cache")))
        with LocalPool() as pool:
            yield pool


def run(trial, pool):
    return run_trial("injected", replace(trial, baselines=False), pool)


@pytest.mark.parametrize("kind", faults.KINDS)
def test_each_kind_of_faulty_operation_is_placed(context, pool, kind):
    subject = subjects.tiny(context, FAMILY.get(kind, "mistral"))
    injection = faults.draw(kind, context.random(kind), subject.spec, subject.length)
    result = run(subject.trial(kind, [injection], "float32"), pool)
    assert result.counts, "the benchmark's own arithmetic does not reproduce the engine"
    assert result.right and result.cause != "wrong" and not result.extra, result.said


@pytest.mark.parametrize(
    ("format", "tensor", "change"),
    [("float16", "attn_norm", {"gain": 1.005}), ("bfloat16", "attn", {"scale": 1.05})],
)
def test_a_small_fault_in_half_precision_is_placed_where_a_usual_allclose_blames_rounding(
    context, pool, format, tensor, change
):
    injection = Injection(2, (tensor,), change, ("norm", "scale"))
    result = run_trial("injected", subjects.tiny(context, "llama").trial("small", [injection], format), pool)
    assert result.right, result.said
    assert not rivals.Setting("rtol 0.001, atol", 1e-3).is_right(result)
    assert "| small | 1 | 1 |" in markdown([result])


@pytest.mark.parametrize("kind", ["overflow", "two at once", "overwritten cache entry", "mis-packed weights"])
def test_drawn_trials_are_placed(context, pool, kind):
    (result,) = run_suite("injected", context, pool, f"{kind}: ")
    assert result.right and result.cause != "wrong", result.said


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "qwen3_moe"])
@pytest.mark.parametrize("format", ["bfloat16", "float16"])
def test_healthy_half_precision_raises_no_alarm(context, pool, family, format):
    model = context.tiny(family)
    both = case(trusted(model), in_format(model, "torch", format), [context.tokens(21)], 4)
    result = run(Trial(family, "dtype", both), pool)
    assert result.verdict == "agree", result.said


def test_a_fault_far_below_rounding_does_not_count(context, pool):
    injection = Injection(1, ("attn_norm",), {"gain": 1.0001}, ())
    result = run(subjects.tiny(context, "llama").trial("tiny", [injection], "bfloat16"), pool)
    assert (result.counts, result.verdict) == (False, "agree")
    assert "| tiny | 0 | 0 | 0 | 0 | 0 | 0 | 1 | 0 | 0 |" in markdown([result])


def test_each_rival_rule_has_a_setting_that_places_a_clear_fault_and_passes_rounding(context, pool):
    subject = subjects.tiny(context, "llama")
    fault = subject.trial("noise", [Injection(2, ("q",), {"noise": 0.3}, ())], "float16")
    results = [run_trial("injected", trial, pool) for trial in (fault, Trial("llama", "dtype", fault.case))]
    for rule in baselines.RULES:
        assert f"| {rule}, a setting for each format | 1 of 1 | 0 of 1 |" in markdown(results)
    assert not any(rivals.Setting(baselines.COSINE, 1e-14).is_right(result) for result in results)


def test_a_rival_gets_the_setting_with_the_fewest_misses_and_false_alarms_in_each_format():
    def result(format, faulty, *limits):
        return replace(BLANK, narrowest=format, faulty=faulty, baselines={baselines.COSINE: limits})

    results = [
        *[result("float32", True, 1e-9, 1e-8), result("float32", False, 1e-8, 1e-3)],
        *[result("bfloat16", True, 1e-4), result("bfloat16", False, 1e-3)],
    ]
    best = rivals.best_by_format("cosine", results)
    assert (best["float32"].limit, best["bfloat16"].limit) == (1e-8, 1e-3)


@pytest.mark.parametrize("format", ["float32", "float16", "int4"])
def test_the_twin_of_the_ratio_rule_has_the_format_of_b_and_not_its_fault(format):
    b = in_format("model", "torch", format)
    twin = twin_of(case(trusted("model"), b | {"patch": "fault.py:patch"}, [], 1)).settings
    assert b.items() <= twin.items() and "patch" not in twin


FOUND = {"stage": "prefill", "layer": 1, "tensor": "attn", "position": 8, "method": "replay"}
TRUTH = fault_at(Place(("prefill",), 1, ("attn",), (8,), ("mask",)))
BLANK = Result("suite", "name", "kind", "float32")


def reported(cause="mask", **changes):
    first = Finding(**FOUND | changes)
    return Report(verdict="diverge", first=first, findings=[first], causes=[Cause(kind=cause, evidence="")])


@pytest.mark.parametrize(
    "change", [{"stage": "decode"}, {"layer": 2}, {"tensor": "q"}, {"position": 9}, {"side": "a"}]
)
def test_any_wrong_part_of_a_place_is_a_miss(change):
    assert score(BLANK, reported(), TRUTH).right
    assert not score(BLANK, reported(**change), TRUTH).right


def test_a_wrong_cause_is_counted():
    assert [score(BLANK, reported(kind), TRUTH).cause for kind in ("mask", "rope")] == ["right", "wrong"]
    misplaced = [score(BLANK, reported(kind, layer=2), TRUTH).cause for kind in ("mask", "rope")]
    assert misplaced == ["none", "wrong"]


@pytest.mark.parametrize("truth", [HEALTHY, TRUTH])
def test_no_verdict_is_a_miss(truth):
    assert not score(BLANK, Report(verdict="inconclusive"), truth).right
