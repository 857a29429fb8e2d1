from dataclasses import replace

import numpy as np
import pytest

from bisect_cli.judge.causes import explain
from bisect_cli.judge.faults import Fault, WeightContext
from bisect_cli.judge.results import Finding
from bisect_cli.judge.weights import compare_weight
from bisect_hooks.core.formats import quantization_step, round_to
from bisect_hooks.core.spec import LayerSpec
from bisect_hooks.core.types import Weight
from tests.judge.causes.contexts import SPEC, make_weights, only_cause

LAYERS = {layer: make_weights(SPEC, layer) for layer in range(3)}
LAYERS[None] = {"embed": LAYERS[1]["up"], "logits": LAYERS[2]["up"]}
NOISE = np.random.default_rng(9).normal(size=(128, 96)).astype(np.float32)


def explain_weight(name, values, format="float32"):
    layer = None if name == "logits" else 0

    def reference_at(layer):
        return {name: Weight(values) for name, values in LAYERS[layer].items()}

    weight, spec = Weight(values, format), replace(SPEC, layers=(LayerSpec(),) * 3)
    distance = compare_weight(layer, name, reference_at(layer)[name], weight, 0)
    assert distance.failing
    found = Finding(stage="weights", tensor=name, side="b", method="exact", error=distance.error)
    return explain(
        Fault(found, WeightContext(layer, name, spec, reference_at(layer), {name: weight}, reference_at))
    )


def permuted(w, heads):
    return w.reshape(heads, 2, -1, w.shape[1]).swapaxes(1, 2).reshape(w.shape)


def unpermuted(w, heads):
    return w.reshape(heads, -1, 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int8/row", "int4/32"])
@pytest.mark.parametrize(
    ("name", "mistake", "words"),
    [
        ("q", np.transpose, "is transposed"),
        ("up", np.transpose, "is transposed: it has the shape [96, 128]"),
        ("up", lambda w: w.T.reshape(w.shape), "is transposed"),
        ("q", lambda w: permuted(w, 6), "permuted for interleaved RoPE, as 6 heads."),
        ("q", lambda w: unpermuted(w, 6), "without having been permuted"),
        ("k", lambda w: unpermuted(permuted(w, 4), 2), "as 4 heads, though it has 2"),
        ("up", lambda w: w.reshape(-1, 2)[:, ::-1].reshape(w.shape), "nibbles"),
        ("up", lambda w: w.reshape(-1, 2, 16)[:, ::-1].reshape(w.shape), "block of 32 swapped"),
        ("up", lambda w: 2 * w, "times what it should be"),
        ("up", lambda w: w * np.exp(NOISE[:, :1]), "wrong scale for each row"),
        ("up", lambda w: w * np.where(np.arange(128) == 3, 2, 1)[:, None], ", in row 3 of 128"),
        ("up", lambda w: LAYERS[0]["gate"], "that of gate"),
        ("v", lambda w: LAYERS[2]["v"], "that of layer 2"),
        ("logits", lambda w: LAYERS[None]["embed"], "output head is the embedding"),
        ("up", np.zeros_like, "all zeros."),
        ("up", lambda w: w * (np.arange(128) < 120)[:, None], "all zeros, in rows 120 to 127 of 128"),
        ("up", lambda w: w + 0.1 * NOISE, "no known mistake"),
    ],
)
def test_the_mistake_in_a_weight_is_named_in_any_format(format, name, mistake, words):
    values = round_to(mistake(LAYERS[None if name == "logits" else 0][name]).astype(np.float32), format)
    only_cause(explain_weight(name, values, format), "weights", words)


@pytest.mark.parametrize(("change", "words"), [(1, "off by +1"), (-1, "off by -1")])
def test_a_norm_with_one_added_or_not_is_named(change, words):
    only_cause(explain_weight("attn_norm", LAYERS[0]["attn_norm"] + change), "weights", words)


@pytest.mark.parametrize(
    ("unpack", "words"),
    [(lambda q: q + 8, "group of 32 is shifted"), (lambda q: q % 16 - 8, "signed and unsigned")],
)
def test_a_wrong_zero_point_is_named(unpack, words):
    step = quantization_step(LAYERS[0]["up"], 4, 32)
    values = unpack(np.rint(LAYERS[0]["up"] / step)) * step
    only_cause(explain_weight("up", values, "int4/32"), "weights", words)


def test_a_weight_on_a_coarser_grid_than_declared_is_quantised():
    only_cause(explain_weight("up", round_to(LAYERS[0]["up"], "int4/32")), "quantization", "int4/32")
