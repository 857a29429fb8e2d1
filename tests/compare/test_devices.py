"""Accelerators' arithmetic, imitated on the CPU. The benchmark's suite `device` draws many more of these."""

from dataclasses import replace
from functools import partial

import pytest

from benchmarks.accuracy.context import Context, case, trusted
from benchmarks.accuracy.imitations import IMITATIONS, Imitated, Imitation
from bisect_cli import compare
from bisect_cli.explain import examination
from bisect_cli.referee.interface import Referee
from bisect_hooks.core.arithmetic import Declared


@pytest.fixture
def run(lab):
    context = Context(lab.folder)

    def run(imitation, model, declares=True, **settings):
        folder = lab.model(model) if model in ("llama", "gemma2") else context.architecture(model)
        b = trusted(folder) | {"dtype": imitation.dtype, "device": "cpu", **settings}
        lab.pool.begin(partial(Imitated, imitation, declares=declares))
        return compare.compare_in(
            lab.pool, case(trusted(folder), b, [context.tokens(20)], 3), confirming=False
        )

    return run


@pytest.mark.parametrize(
    ("name", "model"),
    [
        *((name, "gemma2") for name in IMITATIONS if name != "TF32 convolutions"),
        ("TF32 products", "deepseek_v3"),
        ("TF32 attention", "gpt_neox"),
        ("TF32 convolutions", "lfm2"),
        ("split sums in bfloat16", "gpt_neox"),
        ("float16 accumulators", "gpt_neox"),
        ("a TPU's functions", "gpt_neox"),
    ],
)
def test_what_an_engine_declares_is_no_fault(run, name, model):
    report = run(IMITATIONS[name], model)
    assert report.verdict == "agree", report.summary
    assert report.coverage.referee


@pytest.mark.parametrize(
    ("name", "model", "tensor"),
    [
        ("TF32 products", "llama", "q"),
        ("TF32 attention", "llama", "attn"),
        ("TF32 attention", "gpt_neox", "attn"),
        ("TF32 convolutions", "lfm2", "conv.out_proj:input"),
        ("a TPU's functions", "llama", "act"),
    ],
)
def test_the_same_arithmetic_undeclared_is_found(run, name, model, tensor):
    assert run(IMITATIONS[name], model, declares=False).first.tensor == tensor


@pytest.mark.parametrize("model", ["llama", "gpt_neox"])
def test_tf32_in_attention_excuses_no_linear(run, model):
    everywhere = replace(IMITATIONS["TF32 products"], declared=IMITATIONS["TF32 attention"].declared)
    first = run(everywhere, model).first
    assert first.layer == 0 and first.module.endswith(("q_proj", "query_key_value"))


@pytest.mark.parametrize("name", ["TF32 products", "TF32 attention"])
def test_drift_allows_for_tf32_where_there_is_no_referee(run, monkeypatch, name):
    monkeypatch.setattr(
        examination, "choose_referee", lambda sources, a, *_: Referee(a.description.spec, a, "none")
    )
    report = run(IMITATIONS[name], "llama")
    assert (report.verdict, report.coverage.referee) == ("agree", None), report.summary
    assert run(IMITATIONS[name], "llama", declares=False).first.method == "drift"


def test_float16_sums_in_products_excuse_no_norm(run, lab):
    """As llama.cpp on a GPU declares. A norm that is 0.1% off is within what float16 sums of 64 terms may lose."""
    declared = Declared(matmul="float16", accumulate="float16", norm_accumulate="float32")
    gpu = Imitation("float32", declared, (), lambda *_: None)
    patch = lab.patch(
        "model.model.layers[1].input_layernorm.register_forward_hook(lambda m, x, y: y * 1.001)"
    )
    assert lab.place(run(gpu, "llama", patch=patch))[1:3] == (1, "attn_norm")
    in_norms_too = replace(gpu, declared=Declared(matmul="float16", accumulate="float16"))
    assert run(in_norms_too, "llama", patch=patch).verdict == "agree"


@pytest.mark.parametrize("model", ["llama", "olmo2"])
def test_a_fault_is_still_placed_among_split_sums(run, lab, model):
    patch = lab.patch("model.model.layers[1].mlp.down_proj.register_forward_hook(lambda m, x, y: y * 1.05)")
    first = run(IMITATIONS["split sums in bfloat16"], model, patch=patch).first
    assert (first.layer, first.side) == (1, "b") and ".mlp" in first.module
