"""Architectures that the built-in decoder lacks, refereed by stock transformers. The benchmark has them all."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import bisect_cli
from benchmarks.accuracy.context import Context
from benchmarks.accuracy.run import run_trial
from benchmarks.accuracy.suites import modules
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.types import Prompt
from bisect_cli.errors import NoVerdict
from bisect_cli.recording import watch

IDS = tuple(random.Random(0).sample(range(3, 127), 20))
FLOAT32 = {"dtype": "float32", "attention": "eager"}


@pytest.fixture(scope="module")
def context(lab):
    return Context(lab.folder)


@pytest.fixture
def run(lab, context):
    def run(model_type, b=None, a=FLOAT32, prompts=(IDS,), **options):
        both = {"engine": "torch", "model": context.architecture(model_type)}
        return lab.run(a, b, both, prompts, **{"steps": 3, **options})

    return run


def answer(report):
    first = report.first
    return first and (first.module, first.tensor, first.side, [cause.kind for cause in first.causes])


@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        ("qwen3_5_text", "bfloat16"),
        ("nemotron_h", "float16"),
        ("kimi_linear", "float32"),
        ("lfm2_moe", "bfloat16"),
        ("mamba2", "float16"),
        ("deepseek_v3", "bfloat16"),
        ("glm_moe_dsa", "float16"),
        ("gemma4_text", "bfloat16"),
        ("gemma3n_text", "float16"),
        ("gpt_oss", "bfloat16"),
        ("gpt_neox", "float32"),
        ("bloom", "bfloat16"),
    ],
)
def test_a_healthy_architecture_agrees(run, model_type, format):
    report = run(model_type, {"dtype": format})
    assert (report.verdict, report.coverage.referee) == ("agree", "transformers in float32"), report.summary
    assert report.coverage.cache and report.coverage.weights
    assert [note for note in report.warnings if note.kind == "referee"] == []


@pytest.mark.parametrize(
    ("model_type", "format", "kind"),
    [
        ("deepseek_v3", "bfloat16", "the attention scale"),
        ("deepseek_v3", "float32", "routing"),
        ("deepseek_v3", "float16", "a shared expert left out"),
        ("kimi_linear", "float32", "a cached key or latent"),
        ("nemotron_h", "float32", "a cached key or latent"),
        ("gemma4_text", "float32", "an activation"),
        ("opt", "bfloat16", "a norm left out"),
        ("gpt_neox", "float32", "a gain"),
    ],
)
def test_a_planted_fault_is_placed_with_its_cause(lab, context, model_type, format, kind):
    faults = modules.possible_faults(context.architecture(model_type), format, random.Random(5))
    fault = next(fault for fault in faults if fault.kind == kind)
    result = run_trial("modules", modules.trial(context, model_type, format, fault, measured=False), lab.pool)
    assert (result.right, result.cause, result.extra) == (True, "right", 0), result.said


@pytest.mark.parametrize(
    ("name", "how", "before"),
    [
        ("recurrent_state", "zeroed", True),
        ("recurrent_state", "rounded", False),
        ("conv_state", "shifted", False),
        ("recurrent_state", "stale", True),
    ],
)
def test_a_spoilt_state_is_blamed_and_not_the_next_child(run, context, name, how, before):
    model_type, path = (
        ("lfm2_moe", "model.layers.2.conv") if name == "conv_state" else ("mamba2", "backbone.layers.2.mixer")
    )
    fault = {"path": path, "layer": 2, "name": name, "how": how, "step": 2, "before": before}
    report = run(model_type, {"patch": context.patch("spoil_state", "module_faults", **fault)}, steps=4)
    assert answer(report) == (path, name, "b", ["state"])
    assert (report.first.step, report.first.position, len(report.findings)) == (2, 21, 1)
    assert how in report.causes[0].evidence


def test_a_state_that_restarts_at_each_chunk_is_named_and_confirmed(run, lab):
    forgets = """
        def forget(module, args, kwargs):
            state = kwargs["cache"].layers[0].recurrent_states[0]
            if state is not None and kwargs["hidden_states"].shape[1] > 1:
                state.zero_()
        model.model.layers[0].linear_attn.register_forward_pre_hook(forget, with_kwargs=True)
    """
    assert run("qwen3_5_text", {"prefill_chunk": 7}).verdict == "agree"
    report = run("qwen3_5_text", {"prefill_chunk": 7, "patch": lab.patch(forgets)}, confirming=True)
    assert answer(report) == ("model.layers.0.linear_attn", "recurrent_state", "b", ["state"])
    assert report.first.position == 7 and "every 7 positions" in report.causes[0].evidence
    assert report.confirmation[0].confirmed


def test_padding_that_leaks_into_a_convolution_is_named(run, lab):
    batch = [Prompt(token_ids=IDS, batch="x"), Prompt(token_ids=IDS[:11], batch="x")]
    assert run("lfm2_moe", {}, prompts=batch).verdict == "agree"
    unmasked = """
        def hook(module, args, kwargs):
            return args, kwargs | {"attention_mask": None}
        model.model.layers[2].conv.register_forward_pre_hook(hook, with_kwargs=True)
    """
    report = run("lfm2_moe", {"patch": lab.patch(unmasked)}, prompts=batch)
    assert answer(report) == ("model.layers.2.conv", "conv_state", "b", ["state"])
    assert (report.first.request, report.first.position) == (1, 0)


def test_a_wrong_input_is_the_fault_of_the_code_that_made_it(run, lab):
    hook = "model.model.layers[1].self_attn.kv_b_proj.register_forward_pre_hook(lambda m, x: (x[0] * 1.1,))"
    report = run("deepseek_v3", {"patch": lab.patch(hook)})
    assert report.first.module == "model.layers.1.self_attn"


def test_a_wrong_rope_table_is_blamed_on_the_first_attention(run, lab):
    report = run("gpt_neox", {"patch": lab.patch("model.gpt_neox.rotary_emb.inv_freq *= 1.5")})
    assert (report.first.module, report.first.position) == ("gpt_neox.layers.0.attention", 1)


def test_the_wrong_side_is_named_whichever_it_is(run, lab):
    patch = lab.patch("model.model.layers[2].self_attn.scaling *= 1.2")
    report = run("deepseek_v3", {}, a={"patch": patch})
    assert answer(report) == ("model.layers.2.self_attn", "attn", "a", ["scale", "config"])


def test_a_wrong_weight_is_blamed_on_the_module_that_owns_it(run, lab):
    report = run(
        "mamba2", {"dtype": "bfloat16", "patch": lab.patch("model.backbone.layers[2].mixer.D *= 1.5")}
    )
    assert answer(report) == ("backbone.layers.2.mixer", "mixer.D", "b", ["weights"])
    assert (report.first.stage, len(report.findings)) == ("weights", 1)


def test_a_fault_at_one_position_of_a_long_prompt_is_found(run, lab, monkeypatch):
    monkeypatch.setattr(watch, "VALUE_BUDGET", 0)
    prompts = [tuple(random.Random(1).choices(range(3, 127), k=150))]
    healthy = run("lfm2_moe", {"dtype": "bfloat16"}, prompts=prompts)
    assert healthy.verdict == "agree" and healthy.coverage.rows
    one_row = """
        def hook(module, args, out):
            out[:, 101:102] *= 1.3
        model.model.layers[2].conv.in_proj.register_forward_hook(hook)
    """
    first = run("lfm2_moe", {"patch": lab.patch(one_row)}, prompts=prompts).first
    assert (first.module, first.position) == ("model.layers.2.conv.in_proj", 101)


def test_one_narrow_weight_does_not_loosen_the_other_products_of_its_layer(run, lab):
    patch = """
        import torch
        layer = model.model.layers[1]
        narrow = layer.self_attn.o_proj
        narrow.weight.data = narrow.weight.data.bfloat16()
        narrow.forward = lambda x: torch.nn.functional.linear(x, narrow.weight.float())
        layer.mlp.up_proj.register_forward_hook(lambda m, i, out: out * 1.004)
    """
    report = run("granite", {"patch": lab.patch(patch)})
    assert (1, "up") in [(found.layer, found.tensor) for found in report.findings]


@pytest.mark.parametrize("b", [{"prefill_chunk": 7}, {"cache": "none"}])
def test_distances_between_tokens_are_a_table_and_no_choice_of_a_router(run, b):
    report = run("inkling2_loop_text", b)
    assert (report.verdict, report.warnings) == ("agree", []), report.summary


def test_a_constant_that_is_folded_elsewhere_is_no_fault(run, lab):
    folded = """
        attention = model.model.layers[1].self_attn
        attention.q_b_proj.register_forward_hook(lambda m, i, out: out * 4)
        attention.scaling /= 4
    """
    report = run("deepseek_v3", {"patch": lab.patch(folded)})
    assert report.verdict == "agree" and "self_attn.q_b_proj" in report.coverage.conventions


def test_a_weight_that_only_b_leaves_unloaded_is_a_finding(run, context, tmp_path):
    copy = shutil.copytree(context.architecture("gpt_neox"), tmp_path / "copy")
    weights = load_file(copy / "model.safetensors")
    del weights["gpt_neox.layers.2.mlp.dense_h_to_4h.weight"]
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    report = run("gpt_neox", {"model": str(copy)})
    assert answer(report) == ("gpt_neox.layers.2.mlp.dense_h_to_4h", "up", "b", ["weights"])
    assert "did not find" in report.causes[0].evidence
    with pytest.raises(NoVerdict, match="lacks the weight gpt_neox.layers.2"):
        run("gpt_neox", {}, a={"model": str(copy)})


def test_a_narrow_checkpoint_is_refereed_in_float32(lab, context, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from benchmarks.accuracy.architectures import make_architecture

    make_architecture(tmp_path, "cohere2", vocab_size=2048, intermediate_size=1100)
    AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).save_pretrained(tmp_path)
    report = lab.run(FLOAT32, {"dtype": "float32"}, {"engine": "torch", "model": str(tmp_path)})
    assert (report.verdict, report.warnings) == ("agree", [])
    assert 0 < max(layer.worst for layer in report.map.layers) < 1


def test_without_a_reference_drift_decides_and_names_no_side(lab, context, tmp_path):
    copy = shutil.copytree(context.architecture("gpt_neox"), tmp_path / "copy")
    both = {"engine": "torch", "model": str(copy)}
    hook = "model.gpt_neox.layers[1].mlp.register_forward_hook(lambda m, i, out: out * 2)"
    lab.run(b={"patch": lab.patch(hook)}, both=both)
    traces = [shutil.copytree(lab.pool.watched[side].path, tmp_path / side) for side in "ab"]
    shutil.rmtree(copy)
    report = lab.run(*traces, prompts=())
    assert (report.first.layer, report.first.method, report.first.side) == (1, "drift", None)
    assert any("not on this machine" in note.message for note in report.not_checked)


def test_a_checkpoint_that_the_decoder_lacks_selects_torch(lab, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba2"}))
    assert build_case(Arguments(str(tmp_path))).a.settings["engine"] == "torch"
    assert build_case(Arguments(lab.model())).a.settings["engine"] == "jax"


def test_the_built_in_decoder_names_modules_as_transformers_does(lab):
    for tensor, module in (
        ("attn", "self_attn"),
        ("up", "mlp.up_proj"),
        ("mlp_norm", "post_attention_layernorm"),
    ):
        report = lab.run(b={"patch": lab.tap((f"name == 'layers.1.{tensor}'", "x * 1.5"))})
        assert report.first.module == f"model.layers.1.{module}"


@pytest.mark.environment
def test_the_hybrid_example_finds_the_real_bug_of_its_release():
    report = bisect_cli.run(Path(__file__).parents[2] / "examples" / "hybrid.toml", trust=True)
    assert answer(report) == ("model.layers.0.linear_attn", "conv_state", "b", ["state"])
    assert report.first.position == 8


def test_a_norm_that_runs_head_by_head_is_a_point(run, lab):
    hook = "model.model.layers[0].linear_attn.norm.register_forward_hook(lambda m, i, out: out * 1.01)"
    report = run("qwen3_5_text", {"patch": lab.patch(hook)}, steps=2)
    assert answer(report) == ("model.layers.0.linear_attn.norm", "linear_attn.norm", "b", ["scale"])


def test_a_state_that_is_kept_in_a_narrower_type_is_a_fault(run, lab):
    narrow = """
        def hook(module, args, kwargs, out):
            states = kwargs["cache"].layers[1].recurrent_states
            states[0] = states[0].bfloat16()
        model.backbone.layers[1].mixer.register_forward_hook(hook, with_kwargs=True)
    """
    report = run("mamba2", {"patch": lab.patch(narrow)})
    assert answer(report) == ("backbone.layers.1.mixer", "recurrent_state", "b", ["state"])


def test_a_cause_that_holds_in_one_row_only_says_so(run, lab):
    one_row = """
        def hook(module, args, out):
            out[:, 5:6] = 0
        model.gpt_neox.layers[1].mlp.act.register_forward_hook(hook)
    """
    report = run("gpt_neox", {"patch": lab.patch(one_row)})
    assert report.first.position == 5 and "not in every row" in report.causes[0].evidence


def test_a_model_with_code_of_its_own_is_refereed_by_that_code(lab, context, tmp_path):
    copy = shutil.copytree(context.architecture("olmo2"), tmp_path / "own_code")
    (copy / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.Olmo2Config):\n    model_type = 'own'\n"
        "class Model(transformers.Olmo2ForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((copy / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (copy / "config.json").write_text(json.dumps(config))
    both = {"engine": "torch", "model": str(copy)}
    b = {"patch": lab.patch("model.model.layers[1].self_attn.scaling *= 1.1")}
    with pytest.raises(NoVerdict, match="trust_remote_code"):
        lab.run(b=b, both=both)
    report = lab.run(b=b, both=both | {"engine_args.trust_remote_code": True})
    assert (report.first.module, report.first.side) == ("model.layers.1.self_attn", "b")


def test_a_router_that_a_setting_changed_is_confirmed_and_no_line_is_blamed(run):
    report = run("deepseek_v3", {"config.topk_group": 2}, confirming=True)
    assert (report.first.module, report.first.line) == ("model.layers.1.mlp.gate", None)
    assert report.confirmation[0].confirmed and "bisect_hooks" not in report.first.sources.b


@pytest.mark.parametrize("format", ["float32", "bfloat16"])
def test_layers_that_run_only_the_last_token_are_judged(lab, context, tmp_path, format):
    model = shutil.copytree(context.architecture("gemma4_text"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text("utf-8"))
    config |= {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    (model / "config.json").write_text(json.dumps(config), "utf-8")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(model)
    ).save_pretrained(model)
    (tmp_path / "fault.py").write_text(
        "def patch(model):\n"
        "    model.model.layers[3].mlp.up_proj.register_forward_hook(lambda module, args, out: out * 1.5)\n",
        "utf-8",
    )
    both = {"engine": "torch", "model": str(model)}
    healthy = lab.run(FLOAT32, {"dtype": format}, both, (IDS,), steps=3)
    assert healthy.verdict == "agree", healthy.summary
    faulty = lab.run(
        FLOAT32, {"dtype": format, "patch": f"{tmp_path / 'fault.py'}:patch"}, both, (IDS,), steps=3
    )
    first = faulty.first
    assert (first.module, first.side, first.position) == ("model.layers.3.mlp.up_proj", "b", len(IDS) - 1)
