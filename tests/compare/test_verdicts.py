import pytest

from bisect_cli.case.types import Prompt
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.recording import passes
from tests.manual import python_block

TORCH = {"engine": "torch", "dtype": "float32"}
UP = ("name == 'layers.1.up'", "x * 1.01")


def test_the_faulty_side_is_blamed_whichever_it_is(lab):
    patch = {"patch": lab.tap(UP)}
    for sides, blamed in (((patch, {}), "a"), (({}, patch), "b")):
        report = lab.run(*sides)
        assert (lab.place(report), report.first.side) == (("prefill", 1, "up", 0), blamed)


def test_two_different_faults_in_one_place_blame_both(lab):
    assert lab.run({"patch": lab.tap(UP)}, {"patch": lab.tap((UP[0], "x * 0.9"))}).first.side == "both"


def test_a_later_fault_of_a_does_not_share_the_blame_for_the_first(lab):
    late, early = (lab.tap((f"{UP[0]} and name.step == {step}", "x * 0.9")) for step in (3, 0))
    report = lab.run({"patch": late}, {"patch": early})
    assert [(found.side, found.step) for found in report.findings] == [("b", 0), ("a", 3)]


def test_every_independent_fault_is_listed_with_its_layers(lab):
    sliding = ("name.tensor == 'attn' and name.layer % 2 == 0", "x * 1.01")
    patch = lab.tap(sliding, ("name == 'layers.3.act'", "x * 1.01"))
    findings = lab.run(b={"patch": patch}, both={"model": lab.model("gemma2")}).findings
    assert [(f.tensor, f.layers, f.group) for f in findings] == [
        ("attn", [0, 2], "all sliding-window layers"),
        ("act", [3], None),
    ]


def test_a_changed_weight_is_one_finding_of_the_weights_stage(lab):
    report = lab.run(
        b={"patch": lab.patch("model.model.layers[2].input_layernorm.weight.data *= 1.02")}, both=TORCH
    )
    assert (lab.place(report), len(report.findings)) == (("weights", 2, "attn_norm", None), 1)
    assert report.first.error == pytest.approx(0.02, rel=1e-3)


@pytest.mark.parametrize("value", ["np.nan", "np.inf"])
def test_a_value_that_is_not_finite_is_blamed_where_it_appears(lab, value):
    report = lab.run(
        b={"patch": lab.tap(("name == 'layers.1.gate' and not name.step", f"x.at[0, 2, 5].set({value})"))}
    )
    assert (lab.place(report), report.first.error, len(report.findings)) == (
        ("prefill", 1, "gate", 2),
        None,
        1,
    )


def test_the_plain_rule_blames_the_first_rounding(lab):
    report = lab.run(b={"dtype": "bfloat16"}, both=TORCH, atol=1e-3, rtol=1e-3)
    assert (lab.place(report), report.first.method) == (("prefill", 0, "attn_norm", 0), "fixed")
    assert lab.run(b={"dtype": "bfloat16"}, both=TORCH, threshold=0.3).verdict == "agree"


def test_an_ignored_fault_raises_no_alarm_further_on(lab):
    patch = {"patch": lab.tap(("name == 'layers.0.attn_out' and not name.step", "x.at[:, 0].multiply(2)"))}
    assert lab.run(b=patch, ignore=("attn_out",)).verdict == "agree"
    misspelt = lab.run(b=patch, ignore=("atn_out",))
    assert misspelt.verdict == "diverge"
    assert any("matches no tensor" in note.message for note in misspelt.not_checked)


def test_a_required_tensor_that_was_not_compared_gives_no_verdict(lab):
    assert lab.run(b=TORCH, require=("*.k_cache",)).verdict == "agree"
    assert lab.run(b={**TORCH, "cache": "none"}, require=("k_cache",)).verdict == "inconclusive"


def test_another_referee_finds_what_both_sides_config_hides(lab):
    report = lab.run({"config.rope_theta": 500.0}, {}, referee=lab.model())
    assert (lab.place(report), report.first.side) == (("prefill", 0, "q_rope", 1), "a")


def test_one_configuration_is_checked_against_its_own_cache_free_pass(lab):
    assert "cache-free" in lab.run(both=TORCH).summary
    in_decode = lab.tap(("name == 'layers.2.attn' and name.step", "x * 1.1"))
    report = lab.run(both={"patch": in_decode})
    assert (lab.place(report), report.first.side) == (("decode", 2, "attn", 6), "b")
    with pytest.raises(CaseError, match="no decode"):
        lab.run(steps=1)


def test_the_cache_free_pass_stops_where_the_engine_can_prefill_no_more(lab):
    assert lab.run(both={"prefill_length": 7}).verdict == "agree"


def test_every_row_of_an_uneven_batch_is_judged(lab):
    prompts = [
        Prompt(token_ids=(5, 6, 7, 8, 9), batch="x"),
        Prompt(token_ids=(3, 4)),
        Prompt(token_ids=(9, 8), batch="x"),
    ]
    assert lab.run(b=TORCH, prompts=prompts).verdict == "agree"
    second_row = ("name == 'layers.1.up' and len(x) > 1", "x.at[1].multiply(1.1)")
    assert lab.run(b={"patch": lab.tap(second_row)}, prompts=prompts).first.request == 2


def test_a_large_set_is_sifted_by_logits_and_the_worst_is_dug_into(lab):
    prompts = [(5, 6, 7 + number) for number in range(12)]
    prompts[9] += (1,)
    long_only = ("name == 'layers.1.up' and not name.step and name.positions.max() == 3", "x * 1.1")
    report = lab.run(b={"patch": lab.tap(long_only)}, prompts=prompts, steps=2)
    assert (report.first.request, len(report.requests)) == (9, 12)
    assert "requests" in [note.kind for note in report.not_checked]


def test_an_agreement_names_the_border_that_it_did_not_cross(lab):
    report = lab.run(b=TORCH, both={"model": lab.model("mistral")}, prompts=[(5, 6, 7)])
    assert [note.rerun_with for note in report.not_checked if note.kind == "window"] == ["--prompt-length 16"]


def test_honest_rounding_above_the_kl_limit_diverges_with_no_culprit(lab):
    report = lab.run(b={"quantize": "int4"}, max_kl=1e-4)
    assert (report.verdict, report.first, [cause.kind for cause in report.causes]) == (
        "diverge",
        None,
        ["quantization"],
    )
    assert report.impact.costs[0].error > 0.05


def test_a_penalty_on_one_side_is_a_sampling_fault(lab):
    patch = lab.patch("model.generation_config.repetition_penalty = 9.0")
    report = lab.run(b={"patch": patch}, both=TORCH, prompts=[tuple(range(3, 120))])
    assert (report.first.stage, report.first.side, report.causes[0].kind) == ("sampling", "b", "sampling")


def test_a_side_that_differs_from_itself_is_flaky(lab):
    noisy = lab.tap(("name == 'layers.1.up'", "x * np.random.default_rng().uniform(0.5, 1.5, x.shape)"))
    report = lab.run(b={"patch": noisy})
    assert (lab.place(report), report.causes[-1].kind) == (("prefill", 1, "up", 0), "flaky")


def test_healing_and_carrying_confirm_a_culprit_only_if_it_explains_the_output(lab):
    gross = ("name == 'layers.2.mlp_out'", "-x")
    alone = lab.run(b={"patch": lab.tap(gross)}, confirming=True)
    assert [(trial.kind, trial.confirmed) for trial in alone.confirmation] == [
        ("heal", True),
        ("carry", True),
    ]
    behind = lab.run(b={"patch": lab.tap(UP, gross)}, confirming=True)
    assert [trial.confirmed for trial in behind.confirmation] == [False, False]


@pytest.mark.parametrize("other", [{"num_hidden_layers": 2}, {"seed": 1}, {"family": "gpt2"}], ids=str)
def test_unrelated_models_get_one_sentence(lab, other):
    with pytest.raises(NoVerdict, match="different models"):
        lab.run(b={"model": lab.model(**other)}, both=TORCH)


def test_two_bugs_in_one_tensor_of_different_layers_are_two_findings(lab):
    hooks = """
    model.model.layers[1].mlp.act_fn = __import__("torch").nn.ReLU()
    model.model.layers[3].mlp.down_proj.register_forward_pre_hook(lambda module, args: args[0] * 1.1)
    """
    findings = lab.run(b={"patch": lab.patch(hooks)}, both=TORCH).findings
    assert [(f.tensor, f.layers, f.causes[0].kind) for f in findings] == [
        ("act", [1], "activation"),
        ("act", [3], "scale"),
    ]


def test_findings_whose_causes_were_not_tested_are_counted(lab):
    tensors = ("attn_norm", "q", "k", "v", "attn_out", "mlp_norm", "gate", "up", "act", "mlp_out")
    patch = lab.tap(
        *((f"name == 'layers.{n % 2}.{t}'", f"x * 1.0{n % 9 + 1}") for n, t in enumerate(tensors))
    )
    report = lab.run(b={"patch": patch})
    assert [bool(found.causes) for found in report.findings] == [True] * 8 + [False] * 2
    assert [note.message for note in report.not_checked if note.kind == "causes"] == [
        "Causes were tested for the first 8 findings, not for the other 2."
    ]


def test_what_is_ignored_is_not_agreed_on(lab):
    patch = {"patch": lab.tap(UP)}
    assert lab.run(b=patch, ignore=("up",)).summary.endswith("apart from what is ignored")
    assert lab.run(b=patch, ignore=("*",)).verdict == "inconclusive"
    assert lab.run(b=patch, ignore=("up",), require=("1.up",)).verdict == "inconclusive"


def test_a_kl_over_the_limit_is_put_down_to_rounding_only_where_nothing_is_ignored(lab):
    loose = lab.run(b={"dtype": "bfloat16"}, threshold=0.5, max_kl=1e-12)
    assert (loose.verdict, loose.first, loose.causes[0].kind) == ("diverge", None, "precision")
    assert "not ruled out" in loose.causes[0].evidence
    ignoring = lab.run(b={"patch": lab.tap(UP)}, ignore=("up",), max_kl=1e-12)
    assert (ignoring.verdict, ignoring.causes) == ("diverge", [])


def test_one_configuration_agrees_on_the_steps_that_ran_without_a_cache(lab, monkeypatch):
    monkeypatch.setattr(passes, "CACHE_FREE_TOKENS", 0)
    report = lab.run(both=TORCH, threshold=1e-3, steps=6)
    assert report.verdict == "agree"
    assert [note.message[-6:] for note in report.not_checked if note.kind == "steps"] == ["0-1,5."]


def test_the_manuals_patch_is_placed_and_one_that_does_nothing_is_pointed_out(lab, tmp_path):
    (tmp_path / "mine.py").write_text(python_block("engines/jax.md"))
    report = lab.run(b={"patch": f"{tmp_path / 'mine.py'}:apply"}, prompts=[tuple(range(3, 27))], steps=1)
    assert lab.place(report) == ("prefill", 1, "mlp_out", 20)
    idle = lab.run(b={"patch": lab.tap(("name == 'mlp_out'", "-x"))})
    assert ["patch" in [note.kind for note in r.not_checked] for r in (report, idle)] == [False, True]


def test_one_wrongly_turned_row_is_not_put_down_to_frequencies_that_the_other_rows_deny(lab):
    body = """
    def clamp(module, args, kwargs):
        args = [arg if arg.is_floating_point() else arg.clamp(max=4) for arg in args]
        return tuple(args), {key: value.clamp(max=4) for key, value in kwargs.items()}
    model.model.rotary_emb.register_forward_pre_hook(clamp, with_kwargs=True)
    """
    report = lab.run(b={"patch": lab.patch(body)}, both=TORCH, steps=1)
    assert "rotates position 5 as 4" in report.causes[0].evidence


def test_a_misspelt_required_tensor_gets_the_nearest_name(lab):
    assert "Did you mean k_cache" in lab.run(b=TORCH, require=("kcache",)).summary
