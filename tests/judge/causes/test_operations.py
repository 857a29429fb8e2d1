from dataclasses import replace

import numpy as np
import pytest

from bisect_cli.judge.faults import FaultContext
from bisect_cli.judge.results import Difference
from bisect_cli.judge.rows import Table, pair
from bisect_hooks.core.formats import round_to
from bisect_hooks.decoder.rope import frequencies
from tests.judge.causes.contexts import ROPE, SPEC, Layer, changed, explained, only_cause

both_formats = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
YARN = {
    "kind": "yarn",
    "factor": 4.0,
    "original_context": 32,
    "low": 1.0,
    "high": 32.0,
    "attention_factor": 1.14,
}


@both_formats
@pytest.mark.parametrize(
    ("model", "side", "kind", "words"),
    [
        ({}, {"norm_eps": 0.1}, "norm", "epsilon of 0.1,"),
        ({}, {"norm_offset": 1.0}, "norm", "adds 1"),
        ({"norm_offset": 1.0}, {"norm_offset": 0.0}, "norm", "does not add 1"),
        ({}, {"norm": "layer"}, "norm", "subtracts the mean"),
        ({"norm": "layer"}, {"norm": "rms"}, "norm", "does not subtract"),
        ({}, {"activation": "gelu"}, "activation", "GELU where the model has SiLU"),
        ({}, {"attn_scale": 0.3}, "scale", "attention scale is 0."),
        ({}, {"attn_scale": 1.0}, "scale", "attention scale"),
        ({"attn_softcap": 4.0}, {"attn_softcap": None}, "softcap", "leaves out the soft cap of 4"),
        ({}, {"attn_softcap": 5.0}, "softcap", "has no cap"),
        ({}, {"base": 500.0}, "rope", "RoPE base of "),
        ({}, {"kind": "linear", "factor": 4.0}, "rope", "divides RoPE's positions by "),
        ({}, {"interleaved": True}, "rope", "pairs neighbouring"),
        ({}, {"rope": replace(ROPE, dims=8)}, "rope", "rotates 8 channels"),
        ({}, YARN, "rope", "attention factor of 1.14"),
        (YARN, {"rope": ROPE}, "rope", "leaves out RoPE's yarn"),
        ({"experts": 4, "top_k": 2}, {"top_k": 1}, "config", "to 1 of the experts"),
        ({"experts": 4, "top_k": 2}, {"normalize_top_k": False}, "config", "does not normalise"),
    ],
)
def test_a_side_that_computes_another_model_is_told_which(dtype, model, side, kind, words):
    spec = changed(**model)
    only_cause(Layer(spec, dtype).explain(changed(spec, **side)), kind, words)


@pytest.mark.parametrize(
    ("side", "kind", "words"),
    [
        ({"base": 500000.0}, "rope", "500,000, not 10,000"),
        ({"attn_scale": 0.2625}, "scale", "1.05 times"),
        ({"attn_softcap": 30.0}, "softcap", "at 30,"),
        ({"norm_eps": 1e-3}, "norm", "0.001, not 1e-06"),
    ],
)
def test_in_float32_the_fitted_number_is_the_true_one(side, kind, words):
    only_cause(Layer().explain(changed(**side)), kind, words)


def heads(x):
    return x.reshape(len(x), -1, 16)


@both_formats
@pytest.mark.parametrize(
    ("tensor", "edit", "kind", "words"),
    [
        ("mlp_out", lambda x, _: 2.5 * x, "scale", "times what it should be"),
        ("attn_norm", lambda x, _: 0.95 * x, "scale", "times what it should be"),
        ("attn", lambda x, _: 0.8 * x, "scale", "times what it should be"),
        ("attn_norm", lambda x, _: x * np.linspace(0.8, 1.1, 96), "norm", "another weight"),
        ("q_rope", lambda _, made: made["q"], "rope", "does not apply"),
        ("q", lambda x, _: np.roll(x, 16, 1), "layout", "head 0 holds head 5"),
        ("v", lambda x, _: np.roll(heads(x), 8, 2).reshape(x.shape), "layout", "halves of each head swapped"),
        ("attn", lambda x, _: heads(x).swapaxes(1, 2).reshape(x.shape), "layout", "axes swapped"),
        ("up", lambda x, _: round_to(x, "int4/32"), "quantization", "int4/32"),
        ("gate", lambda x, _: round_to(x, "float8_e4m3"), "precision", "float8_e4m3"),
    ],
)
def test_a_tensor_that_is_changed_after_it_is_made_is_told_how(dtype, tensor, edit, kind, words):
    only_cause(Layer(dtype=dtype).explain(edits={tensor: edit}), kind, words)


@both_formats
def test_rope_at_other_positions_is_found_even_when_only_decode_has_it(dtype):
    layer, speeds = Layer(dtype=dtype), frequencies(ROPE, 1)
    only_cause(layer.explain(angles=np.outer(layer.positions + 1, speeds)), "rope", "off by +1")
    late = layer.positions + 44 * (layer.positions >= 20)
    only_cause(layer.explain(angles=np.outer(late, speeds)), "rope", "off by +44", "decode step 1")
    stuck = np.minimum(layer.positions, 19)
    only_cause(layer.explain(angles=np.outer(stuck, speeds)), "rope", "position 21 as 19")


def test_rope_is_worked_out_from_the_data_where_no_spec_describes_it():
    layer = Layer()
    context = layer.context(layer.run(changed(**YARN)))
    bare = replace(context, spec=changed(rope=None), redo=None)
    only_cause(explained(bare), "rope", "other frequencies", "1.14, not 1.")


@both_formats
def test_rope_positions_in_bfloat16_are_a_matter_of_precision(dtype):
    layer = Layer(dtype=dtype, prompt=300)
    angles = np.outer(round_to(layer.positions, "bfloat16"), frequencies(ROPE, 1))
    only_cause(layer.explain(angles=angles), "precision", "positions to bfloat16")


def test_a_product_of_rounded_operands_is_a_matter_of_precision():
    layer = Layer()
    weight = round_to(layer.weights["up"], "bfloat16")
    edits = {"up": lambda _, made: round_to(made["mlp_norm"], "bfloat16") @ weight.T}
    only_cause(layer.explain(edits=edits), "precision", "the input and the weight", "bfloat16")


def zeroed_rows(layer, peak, channels=1):
    layer.x[[0, 7], :channels] = peak
    return {"attn_norm": lambda x, made: x * (np.abs(made["in"]).max(1, keepdims=True) < peak)}


@pytest.mark.parametrize("unrecorded", [(), ("attn_norm",), ("attn_norm", "q", "k", "v", "q_rope", "k_rope")])
@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize(("peak", "channels", "words"), [(2400, 1, "its square"), (150, 8, "sum to")])
def test_a_norm_that_overflows_is_found_even_inside_a_span(unrecorded, norm, peak, channels, words):
    layer = Layer(changed(norm=norm), "float16", unrecorded=unrecorded)
    only_cause(layer.explain(edits=zeroed_rows(layer, peak, channels)), "overflow", words)


def test_a_norm_for_each_head_overflows_in_that_head_alone():
    layer = Layer(changed(qk_norm=True), "float16")
    layer.weights["q"][3] *= 300

    def lose(x, made):
        return (heads(x) * (np.abs(heads(made["q"])).max(2, keepdims=True) < 256)).reshape(x.shape)

    only_cause(layer.explain(edits={"q_norm": lose}), "overflow", "its square")


def test_a_value_past_float16_is_an_overflow():
    layer = Layer(dtype="float16")
    layer.weights["up"][5] *= 1e5
    only_cause(layer.explain(), "overflow", "past float16's 65,504")


@pytest.mark.parametrize(
    ("unrecorded", "side", "kind"),
    [
        (("gate", "up", "act"), {"activation": "relu"}, "activation"),
        (("attn_norm",), {"norm_offset": 1.0}, "norm"),
        (("q_rope", "k_rope"), {"interleaved": True}, "rope"),
    ],
)
def test_a_fault_in_an_unrecorded_tensor_is_named_at_the_end_of_its_span(unrecorded, side, kind):
    only_cause(Layer(unrecorded=unrecorded).explain(changed(**side)), kind)


def test_a_soft_cap_on_logits_is_found_with_no_referee_to_redo():
    logits, rows = np.random.default_rng(0).normal(0, 10, (3, 50)).astype(np.float32), np.arange(3)
    compared = pair(None, "logits", Table(rows, rows, 30 * np.tanh(logits / 30)), Table(rows, rows, logits))
    context = FaultContext(compared.allowing(np.full(3, 2e-5)), 1, changed(logit_softcap=30.0))
    only_cause(explained(context), "softcap", "soft cap of 30 on logits")


def test_a_config_is_blamed_only_where_its_difference_gives_the_tensor():
    layer, side = Layer(), changed(base=500.0)
    made = layer.run(side)
    assert [cause.kind for cause in explained(layer.context(made, side)).causes] == ["rope", "config"]
    only_cause(explained(layer.context(made, changed(base=700.0, norm_eps=0.1))), "rope")


@both_formats
@pytest.mark.parametrize("tensor", ["attn_norm", "k", "k_rope", "attn", "act", "out"])
@pytest.mark.parametrize("fault", ["noise", "one row", "zero row", "tail", "nan"])
def test_a_fault_of_no_known_kind_gets_a_shape_and_no_cause(dtype, tensor, fault):
    def edit(x, _):
        x, noise = x.copy(), np.random.default_rng(5).normal(size=x.shape) * x.std()
        if fault == "noise":
            x += 0.1 * noise
        elif fault == "one row":
            x[9] += 0.1 * noise[9]
        else:
            x[{"zero row": np.s_[9], "tail": np.s_[:, -3:], "nan": np.s_[9, 2]}[fault]] = (
                np.nan if fault == "nan" else 0
            )
        return x

    found = Layer(dtype=dtype).explain(edits={tensor: edit})
    assert (found.tensor, found.causes) == (tensor, [])
    words = {"noise": "spread over", "tail": "where B has zeros", "nan": "not finite"}.get(
        fault, "(position 9)"
    )
    assert words in found.shape


def test_advice_names_the_blamed_side_and_the_setting_that_bears_on_the_cause():
    layer = Layer(SPEC, "float16")
    context = layer.context(layer.run(edits=zeroed_rows(layer, 2400)))
    settings = {"dtype": "float32", "norm_dtype": None, "cache_dtype": "float32"}
    differences = [Difference(kind="setting", key=key, a="float16", b=b) for key, b in settings.items()]
    cause = only_cause(explained(context, "a", differences), "overflow", "A's norm")
    assert cause.advice.endswith("-a norm_dtype=float32")
