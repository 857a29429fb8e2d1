import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bisect_hooks import Refusal, tap
from bisect_hooks.capture import pieces, traced

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 10
TWO = ((1, 2, 3), (4, 5, 6))


def scanned(x, wrap=lambda body: body, tap=tap):
    def body(x, i):
        return tap("out", jnp.sin(x) + i, layer=i), None

    return jax.lax.scan(wrap(body), x, jnp.arange(3))[0]


def assert_layers(found):
    x = X
    for layer in range(3):
        x = np.sin(x) + layer
        assert_allclose(found[layer, "out"], x, atol=1e-6)


def test_a_tap_leaves_nothing_in_the_jaxpr_when_nobody_records():
    assert str(jax.make_jaxpr(scanned)(X)) == str(
        jax.make_jaxpr(lambda x: scanned(x, tap=lambda _, x, layer: x))(X)
    )
    assert tap("out", X, 0) is X


@pytest.mark.parametrize(
    "run",
    [
        scanned,
        jax.jit(jax.vmap(scanned)),
        jax.vmap(jax.jit(jax.vmap(scanned))),
        jax.grad(lambda x: scanned(x).sum()),
        jax.jit(jax.grad(lambda x: jax.vmap(lambda row: scanned(row, jax.checkpoint))(x).sum())),
    ],
    ids=["scan", "vmap", "vmap twice", "grad", "remat"],
)
def test_taps_give_whole_arrays_under_every_transform_and_change_no_result(caught, run):
    results = []
    assert_layers(caught(lambda: results.append(run(X)), TWO))
    assert_allclose(results[0], run(X), atol=1e-6)


def test_a_map_over_layers_is_split_by_layer(caught):
    found = caught(lambda: jax.vmap(lambda x, i: tap("out", x, i))(X, jnp.array([1, 0])))
    assert_array_equal([found[1, "out"][0], found[0, "out"][0]], X)


@pytest.mark.parametrize("old_jax", [False, True])
def test_a_function_jitted_earlier_is_recorded_and_has_no_callback_afterwards(caught, monkeypatch, old_jax):
    if old_jax:
        monkeypatch.setattr(traced, "_IN_CACHE_KEY", None)
    run = jax.jit(lambda x: scanned(x))
    run(X)
    for _ in range(2):
        assert_layers(caught(lambda: run(X), TWO))
    assert "callback" not in run.lower(X).as_text()


def test_the_order_of_callbacks_does_not_matter(caught):
    def body(x, i):
        return tap("second", tap("first", x + 1, i) * 2, i), None

    def backwards():
        jax.lax.scan(body, X, jnp.arange(2))
        jax.effects_barrier()
        pieces.current.pieces.reverse()

    assert_allclose(caught(backwards, TWO)[1, "first"], (X + 1) * 2 + 1)
    assert caught.trace.tensors(0, 0, 1) == ["first", "second"]


def test_a_scan_that_does_not_say_the_layer_is_refused(caught):
    with pytest.raises(Refusal, match="several values.*layer="):
        caught(lambda: scanned(X, tap=lambda name, x, layer: tap(name, x, 0)), TWO)


def test_bfloat16_and_traced_positions_are_kept(caught):
    run = jax.jit(lambda x, positions: tap("out", x.astype(jnp.bfloat16), 0, positions=positions))
    found = caught(lambda: run(X[:1], jnp.array([-1, 0, 1])), [(7, 8)])
    assert_array_equal(found[0, "out"][0], X[0, 1:].astype(jnp.bfloat16).astype(np.float32))
    assert caught.trace.manifest.description.dtype == "bfloat16"


SHARDED = """
import sys, pathlib, jax, numpy as np, bisect_hooks
from jax.sharding import Mesh, PartitionSpec as P
from bisect_hooks.core.trace import Trace

mesh = Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("data", "model"))
x, path = np.arange(48, dtype=np.float32).reshape(2, 3, 8), pathlib.Path(sys.argv[1])

def check(spec, told):
    body = lambda x: bisect_hooks.tap("q", x, 0, sharded=told)
    with bisect_hooks.record(path) as recording, recording.request([[1, 2, 3]] * 2).step() as step:
        jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec))(x)
        step.chose([0, 0])
    print(all((Trace(path).read(bisect_hooks.Site(0, n, 0, 0, "q")).values == x[n]).all() for n in (0, 1)))

for spec in P("data", None, "model"), P(None, None, ("model", "data")), P("model"):
    check(spec, spec)
check(P(), None)
try:
    check(P(None, None, "model"), None)
except bisect_hooks.Refusal as refusal:
    print("sharded=" in str(refusal))
"""


def test_shards_are_joined_by_their_global_index_and_unexplained_ones_are_refused(tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED, tmp_path / "trace"], env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["True"] * 5, done.stderr
