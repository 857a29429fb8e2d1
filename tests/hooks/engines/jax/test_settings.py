"""Each setting really does what it says."""

import json
import os
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import round_to, widen
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.tap import HOST
from bisect_hooks.core.types import Request, Watch
from bisect_hooks.engines.jax.engine import load
from bisect_hooks.engines.jax.settings import INFO
from tests.checkpoints import make_checkpoint
from tests.conformance import check_engine

REQUEST = Request(0, ((5, 17, 33, 9, 64, 21),), 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(make_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=2))


class Keep:
    replaces = False

    def __init__(self):
        self.chunks = defaultdict(list)

    def __call__(self, site, positions, values, format=None, arrays=HOST, shard=None):
        self.chunks[site.layer, site.tensor].append(np.array(widen(arrays.take(values, None))))

    def __getitem__(self, named):
        return np.concatenate(self.chunks[named])


@pytest.fixture(scope="module")
def run(model):
    def run(**settings):
        kept = Keep()
        load({"model": model, **settings}).run([REQUEST], Watch(), kept)
        return kept

    return run


@pytest.fixture
def patch(tmp_path):
    def patch(*lines):
        (tmp_path / "patch.py").write_text("\n    ".join(["def patch(model):", *lines]))
        return f"{tmp_path / 'patch.py'}:patch"

    return patch


def error(kept, reference, named=(None, "logits")):
    return np.linalg.norm(kept[named] - reference[named]) / np.linalg.norm(reference[named])


def fits(values, format):
    return np.array_equal(values, round_to(values, format))


def test_the_engine_keeps_every_promise_in_chunks_and_with_padding(model):
    check_engine({"engine": "jax", "model": model, "prefill_chunk": 4, "prefill_length": 12}, model)


def test_dtype_rounds_every_tensor_but_those_kept_in_float32(run):
    kept = run(dtype="bfloat16", keep_float32="1.out")
    assert [named for named in kept.chunks if not fits(kept[named], "bfloat16")] == [(1, "out")]
    assert 1e-3 < error(kept, run()) < 0.1


def test_norm_dtype_is_where_a_norm_overflows(run, patch):
    loud = patch("model.weights[None]['embed'] *= 4000")
    assert run(patch=loud)[0, "attn_norm"].all()
    assert not run(patch=loud, norm_dtype="float16")[0, "attn_norm"].any()


def test_cache_dtype_rounds_the_cache_alone(run):
    kept = run(cache_dtype="float16")
    assert not fits(kept[0, "k_rope"], "float16")
    assert_array_equal(kept[0, "k_cache"], round_to(kept[0, "k_rope"], "float16"))
    kept = run(cache_dtype="int8")
    heads = kept[0, "v_cache"].reshape(6, -1, 16)
    codes = heads / np.abs(heads).max(-1, keepdims=True) * 127
    assert_allclose(codes, np.rint(codes), atol=1e-3)
    assert_allclose(kept[0, "v_cache"], kept[0, "v"], atol=0.02)


def test_the_lengths_shape_the_real_arrays_and_leave_the_result_alone(run, patch, capsys):
    telling = patch(
        "return lambda name, x: (name == 'layers.0.k_cache' and print(x.shape[1], name.positions.size), x)[1]"
    )
    kept = run(patch=telling, cache_length=24, prefill_length=12, prefill_chunk=4)
    assert capsys.readouterr().out == "24 4\n" * 3
    assert error(kept, run()) < 1e-5


def test_eager_attention_rounds_its_scores_and_sdpa_is_jaxs_own(run, monkeypatch):
    default, eager = (
        run(dtype="bfloat16", keep_float32="1.out", attention=kind) for kind in ("default", "eager")
    )
    assert error(eager, default, (0, "q_rope")) == 0 < error(eager, default, (0, "attn")) < 0.05
    import jax

    calls, real = [], jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(1) or real(*a, **k))
    assert error(run(attention="sdpa"), run()) < 1e-5 and calls


@pytest.mark.parametrize(("bits", "group"), [(8, 32), (4, 64)])
def test_the_quantised_weights_that_are_told_are_those_that_are_used(model, run, bits, group):
    settings = {"quantize": f"int{bits}", "quantize_group": group}
    weight, kept = load({"model": model, **settings}).weights(0)["q"], run(**settings)
    groups = weight.values.reshape(-1, group)
    codes = groups / np.abs(groups).max(-1, keepdims=True) * 2 ** (bits - 1)
    assert weight.format == f"int{bits}/{group}"
    assert_allclose(codes, np.rint(codes), atol=1e-3)
    assert_allclose(kept[0, "q"], kept[0, "attn_norm"] @ weight.values.T, atol=1e-5)
    assert 2.0**-bits / 2 < error(kept, run(), (0, "q")) < 2.0**-bits * 3


def test_a_config_override_changes_its_own_operation_first(run):
    kept, plain = run(**{"config.rope_theta": 50.0}), run()
    assert error(kept, plain, (0, "q")) < 1e-6 and error(kept, plain, (0, "q_rope")) > 0.1


def test_a_patchs_tap_changes_what_flows_on(run, patch):
    kept = run(patch=patch("return lambda name, x: x * 0 if name == 'layers.1.attn' else x"))
    assert kept[0, "attn_out"].any() and not kept[1, "attn_out"].any()


SHARDED = """
import sys, json, numpy as np
from bisect_hooks.core.types import Request, UNWATCHED
from bisect_hooks.engines.jax.engine import load

def tap(site, positions, values, format, arrays):
    logits.append(arrays.take(values, None)[-1].tolist())

tap.replaces, logits = False, []
engine = load({"model": sys.argv[1], "tensor_parallel": 2})
engine.run([Request(0, ((5, 17, 33, 9, 64, 21),), 1)], UNWATCHED, tap)
print(json.dumps([[s.data.shape for s in engine._parameters.arrays[0]["q"].addressable_shards], logits]))
"""


def test_tensor_parallel_splits_the_weights_and_leaves_the_logits_alone(model, run):
    environment = {**os.environ, **INFO.environment({"tensor_parallel": 2}), "JAX_PLATFORMS": "cpu"}
    shapes, logits = json.loads(
        subprocess.check_output([sys.executable, "-c", SHARDED, model], env=environment)
    )
    assert shapes == [[32, 64]] * 2
    assert_allclose(logits, run()[None, "logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache_length": 5}, "do not fit"),
        ({"prefill_length": 5}, "Raise prefill_length"),
        ({"quantize": "int4", "quantize_group": 3}, "must be even"),
        ({"tensor_parallel": 3}, "does not divide"),
        ({"keep_float32": "9.out"}, "no operation is named 9.out"),
        ({"engine_args.x": 1}, "no use for engine_args.x"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(model, tmp_path, settings, message):
    with pytest.raises(Refusal, match=message):
        record(load({"model": model, **settings}), Job((REQUEST,)), tmp_path)
