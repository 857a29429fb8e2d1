"""Each way in which a judge of local errors is known to go wrong."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bisect_cli.case.types import Prompt

TORCH = {"engine": "torch", "dtype": "float32"}
LONGROPE = {
    "original_max_position_embeddings": 8,
    "sliding_window": None,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0] * 8,
        "long_factor": [2.0 + n for n in range(8)],
    },
}


@pytest.fixture(scope="module")
def unknown(lab):
    """An architecture that the built-in decoder lacks."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 3}
    config = AutoConfig.for_model("olmo2", vocab_size=128, eos_token_id=2, initializer_range=0.15, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(lab.folder / "olmo2")
    return {"engine": "torch", "model": str(lab.folder / "olmo2")}


def test_a_near_tie_in_a_router_is_no_fault(lab):
    both = {"engine": "torch", "model": lab.model("mixtral")}
    report = lab.run({"dtype": "float32"}, {"dtype": "bfloat16"}, both, prompts=[tuple(range(3, 128))])
    assert report.verdict == "agree"
    assert [note.kind for note in report.warnings] == ["experts"]


def test_a_float8_cache_is_held_to_its_own_format(lab):
    patch = lab.patch('model.generation_config.cache_config = {"backend": "fp8"}')
    report = lab.run({}, {"cache": "quantized", "patch": patch}, TORCH, steps=1)  # the prompt fixes its scale
    assert report.verdict == "agree", report.summary
    assert report.coverage.cache


FOLDED_SCALE = """
for layer in model.model.layers:
    layer.self_attn.q_proj.weight.data *= layer.self_attn.scaling
    layer.self_attn.scaling = 1.0
"""
FOLDED_NORM = """
for layer in model.model.layers:
    norm = layer.post_attention_layernorm.weight.data
    layer.mlp.gate_proj.weight.data *= norm
    layer.mlp.up_proj.weight.data *= norm
    norm.fill_(1)
"""


@pytest.mark.parametrize("fold", [FOLDED_SCALE, FOLDED_NORM], ids=["scale", "norm"])
def test_a_folded_constant_is_a_convention(lab, fold):
    report = lab.run(b={"patch": lab.patch(fold)}, both=TORCH)
    assert report.verdict == "agree", report.summary
    assert "folded" in [note.kind for note in report.not_checked]


def test_a_fault_behind_a_folded_constant_is_blamed_on_the_end_of_the_block(lab):
    patch = lab.patch(FOLDED_SCALE + "model.model.layers[2].self_attn.scaling = 1.1")
    assert lab.place(lab.run(b={"patch": patch}, both=TORCH)) == ("prefill", 2, "attn", 1)


def test_a_side_that_recomputes_every_row_agrees_with_a_cached_one(lab):
    assert lab.run({"cache": "none"}, {}, TORCH).verdict == "agree"


def test_keys_that_the_other_side_has_recomputed_are_stale(lab):
    model = lab.folder / "longrope"
    model.mkdir()
    source = Path(lab.model("phi3"))
    (model / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    (model / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | LONGROPE)
    )
    never_refills = lab.patch(
        "import functools, transformers\n"
        "plain = transformers.GenerationMixin.prepare_inputs_for_generation\n"
        "model.__class__ = type('Phi3', (type(model),), {'prepare_inputs_for_generation': plain})"
    )
    assert lab.run({}, TORCH, {"model": str(model)}).verdict == "agree"
    report = lab.run({}, {**TORCH, "patch": never_refills}, {"model": str(model)})
    assert (lab.place(report), report.first.step, report.first.side) == (("decode", 0, "k_cache", 1), 3, "b")


def test_state_is_kept_within_a_series_and_restored_between_requests(lab):
    leaks = lab.patch(
        """
        attention = model.model.layers[1].self_attn
        def remember(module, args, kwargs):
            if kwargs["hidden_states"].shape[1] > 1:
                module.scaling, module.next = getattr(module, "next", module.scaling), 0.3
        attention.register_forward_pre_hook(remember, with_kwargs=True)
        """
    )
    prompts = [(5, 6, 7), (8, 9, 10)]
    assert lab.run(b={"patch": leaks}, both=TORCH, prompts=prompts).verdict == "agree"
    report = lab.run(
        b={"patch": leaks}, both=TORCH, prompts=[Prompt(token_ids=ids, series="s") for ids in prompts]
    )
    assert (report.first.request, lab.place(report)) == (1, ("prefill", 1, "attn", 1))


def test_an_unknown_architecture_is_refereed_in_float32_even_if_a_is_not(lab, unknown):
    both = {**unknown, "dtype": "bfloat16"}
    healthy = lab.run(b={"attention": "eager"}, both=both)
    assert (healthy.verdict, healthy.coverage.referee) == ("agree", "transformers in float32")
    hook = "model.model.layers[1].mlp.up_proj.register_forward_hook(lambda m, i, out: out * 1.1)"
    assert lab.place(lab.run(b={"patch": lab.patch(hook)}, both=both)) == ("prefill", 1, "up", 0)


def test_two_sides_that_are_off_alike_agree_with_a_warning(lab):
    report = lab.run(b={"cache_length": 64}, both={"patch": lab.tap(("name == 'layers.1.up'", "x * 1.5"))})
    assert report.verdict == "agree"
    assert "layer 1, up" in report.warnings[0].message


def test_a_weight_that_both_sides_have_wrong_hides_no_fault_of_b(lab):
    shared = "model.weights[1]['up'] *= 1.05\n"
    own = "return lambda name, x: x * 1.5 if name == 'layers.1.up' else x"
    report = lab.run({"patch": lab.patch(shared)}, {"patch": lab.patch(shared + own)})
    assert lab.place(report) == ("prefill", 1, "up", 0)


def test_drift_on_a_one_token_prompt_raises_no_alarm(lab):
    assert lab.run(b={"dtype": "bfloat16"}, both=TORCH, prompts=[(7,)]).verdict == "agree"


def test_an_error_that_grows_gives_its_crossing_its_worst_row_and_a_count(lab):
    grows = "x * (1 + 1e-5 * np.maximum(name.positions, 0)[..., None] ** 1.5)"
    first = lab.run(b={"patch": lab.tap(("name == 'layers.2.mlp_out'", grows))}).first
    assert (first.position, first.rows) == (2, 7)
    assert first.worst_position > first.position and first.worst_error > first.error


@pytest.mark.parametrize("options", [{}, {"threshold": 1e-3}], ids=["auto", "plain"])
def test_one_clobbered_cache_entry_is_found_at_the_step_that_clobbers_it(lab, options):
    clobber = ("name == 'layers.1.v_cache' and name.step == 2", "x.at[:, 1].multiply(1.01)")
    report = lab.run(b={"patch": lab.tap(clobber)}, **options)
    assert (lab.place(report), report.first.step) == (("decode", 1, "v_cache", 1), 2)


def test_eviction_from_a_sliding_cache_is_no_fault(lab):
    report = lab.run(b=TORCH, both={"model": lab.model("mistral")}, steps=8)
    assert (report.verdict, report.coverage.cache) == ("agree", True)
