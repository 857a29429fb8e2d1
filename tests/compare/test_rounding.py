"""Where rounding costs most, `keep_float32` on torch, and overflow inside a module."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.accuracy.context import Context
from bisect_cli.case.types import Case, Options, Prompt
from bisect_cli.compare import compare_in
from bisect_cli.errors import NoVerdict
from bisect_cli.searching.course import Course
from bisect_cli.searching.trials import Trials

IDS = (5, 17, 33, 9, 64, 21, 80, 41)
FLOAT32 = {"dtype": "float32", "attention": "eager"}


def edited(lab, name, edit):
    """A tiny GPT-NeoX, of which the built-in decoder knows nothing."""
    folder = shutil.copytree(Context(lab.folder).architecture("gpt_neox"), lab.folder / name)
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return {"engine": "torch", "model": str(folder)}


@pytest.fixture(scope="module")
def large_logits(lab):
    """Every logit has 2,048 added to it, where bfloat16 counts in sixteens."""

    def edit(weights):
        head = next(key for key in weights if key.startswith(("embed_out", "lm_head")))
        weights["gpt_neox.final_layer_norm.weight"][0] = 0
        weights["gpt_neox.final_layer_norm.bias"][0] = 64
        weights[head][:, 0] = 32

    return edited(lab, "large-logits", edit)


@pytest.fixture(scope="module")
def large_scores(lab):
    """Layer 1's queries and keys are 400 in one channel that is not rotated."""

    def edit(weights):
        name = "gpt_neox.layers.1.attention.query_key_value"
        config = Path(Context(lab.folder).architecture("gpt_neox")) / "config.json"
        count = json.loads(config.read_bytes())["num_attention_heads"]
        weights[f"{name}.bias"].reshape(count, 3, -1)[0, :2, -1] = 400
        weights[f"{name}.weight"].reshape(count, 3, -1, weights[f"{name}.weight"].shape[1])[0, :2, -1] = 0

    return edited(lab, "large-scores", edit)


def searched(lab, both, b, **options):
    def compare(case, anew):
        lab.pool.begin(None)
        return compare_in(lab.pool, case, confirming=anew)

    sides = lab.side("a", {**both, **FLOAT32}), lab.side("b", {**both, **FLOAT32, **b})
    case = Case(*sides, (Prompt(token_ids=IDS),), Options(steps=2, **options))
    return Course(case, Trials(compare, lambda *_: None)).run([]).search


def test_a_run_names_the_module_whose_rounding_costs_most(lab, large_logits):
    report = lab.run(FLOAT32, {"dtype": "bfloat16"}, large_logits, (IDS,), confirming=True, max_kl=0.02)
    found, [cause] = report.impact.costliest, report.causes
    assert (report.verdict, report.first, cause.kind) == ("diverge", None, "precision")
    assert found.module == "lm_head" and found.kl < found.kl_before / 10
    assert "lm_head" in cause.evidence and "-b keep_float32=lm_head" in cause.advice


@pytest.mark.parametrize("name", ["lm_head", "logits", "*"])
def test_keeping_that_module_in_float32_heals_it(lab, large_logits, name):
    report = lab.run(FLOAT32, {"dtype": "bfloat16", "keep_float32": name}, large_logits, (IDS,), max_kl=0.02)
    assert report.verdict == "agree", report.summary


def test_a_module_that_the_model_lacks_is_refused(lab):
    with pytest.raises(NoVerdict, match="no module is named haed. Write it as model.layers.0"):
        lab.run(FLOAT32, {"dtype": "bfloat16", "keep_float32": "haed"}, {"engine": "torch"})


def test_a_search_finds_the_head_and_the_kl_that_remains(lab, large_logits):
    search = searched(lab, large_logits, {"dtype": "bfloat16"}, max_kl=0.02)
    assert search.keep_float32 == ["lm_head"] and 0 < search.kl_in_float32 < 0.02


def test_a_search_finds_the_module_that_overflows(lab, large_scores):
    search = searched(lab, large_scores, {"dtype": "float16"})
    assert search.keep_float32 == ["gpt_neox.layers.1.attention"]


def test_a_fused_kernel_shows_the_headroom_of_its_scores(lab, large_scores):
    report = lab.run(
        FLOAT32, {"dtype": "float16", "attention": "sdpa"}, large_scores, (IDS,), confirming=True
    )
    least = report.headroom[0]
    assert (least.side, least.layer, least.tensor, least.what) == ("b", 1, "attention (q·k)", "scores")
    assert least.peak == pytest.approx(160_000, rel=0.01)


def test_an_overflow_on_both_sides_is_named_with_its_true_peak(lab, large_scores):
    both = {**large_scores, "dtype": "float16", "attention": "eager"}
    report = lab.run({}, {"cache": "none"}, both, (IDS,), confirming=True)
    assert (report.first.side, [cause.kind for cause in report.causes]) == ("both", ["overflow"])
    peaks = {entry.side: entry.peak for entry in report.headroom if entry.tensor == "attention (bmm)"}
    assert peaks == pytest.approx({"a": 160_000, "b": 160_000}, rel=0.01)
