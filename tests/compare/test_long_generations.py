import pytest

from bisect_hooks.core import row_blocks
from tests.compare.conftest import IDS

STEPS, LATE = 80, 70


@pytest.mark.parametrize("engine", ["jax", "torch"])
def test_a_long_healthy_generation_agrees_and_never_holds_all_its_logits(lab, engine, monkeypatch):
    monkeypatch.setattr(row_blocks.RowBlocks, "whole", lambda _: pytest.fail("all steps were joined"))
    report = lab.run(b={"attention": "eager"}, both={"engine": engine}, steps=STEPS)
    assert report.verdict == "agree"


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_fault_at_one_late_step_is_found_there_by_either_referee(lab, tmp_path, family):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=128, eos_token_id=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    patch = lab.patch(f"""
        attention, now = model.model.layers[1].self_attn, []
        attention.register_forward_pre_hook(
            lambda _, args, kwargs: now.append(int(kwargs["position_ids"].max())), with_kwargs=True
        )
        attention.o_proj.register_forward_hook(
            lambda _, args, out: out * 1.1 if now[-1] == {len(IDS) - 1 + LATE} else out
        )
    """)
    report = lab.run(b={"patch": patch}, both={"engine": "torch", "model": str(tmp_path)}, steps=STEPS)
    assert lab.place(report) == ("decode", 1, "attn_out", len(IDS) - 1 + LATE)
    assert (report.first.step, report.first.side) == (LATE, "b")


LATE_LOGITS = """
    import torch
    now = []
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: now.append(int(kwargs["position_ids"].max())), with_kwargs=True
    )
    model.lm_head.register_forward_hook(lambda _, args, out: {} if now[-1] == {} else out)
"""


@pytest.mark.parametrize(
    ("wrong", "options"),
    [
        ("out * 1.1", {}),
        ("out * 1.1", {"atol": 1e-3}),
        ("out.index_fill(-1, torch.tensor([5]), 9.0)", {}),
    ],
)
def test_wrong_logits_are_found_alike_in_blocks_and_at_once(lab, monkeypatch, wrong, options):
    patch = lab.patch(LATE_LOGITS.format(wrong, len(IDS) - 1 + LATE))
    in_blocks = lab.run(b={"patch": patch}, both={"engine": "torch"}, steps=STEPS, **options).first
    monkeypatch.setattr(row_blocks, "BLOCK_ROWS", STEPS)
    at_once = lab.run(b={"patch": patch}, both={"engine": "torch"}, steps=STEPS, **options).first
    assert (in_blocks.tensor, in_blocks.step, in_blocks.rows) == ("logits", LATE, at_once.rows)
    assert (in_blocks.error, in_blocks.threshold) == pytest.approx((at_once.error, at_once.threshold), 1e-4)
    assert [cause.kind for cause in in_blocks.causes] == [cause.kind for cause in at_once.causes]
