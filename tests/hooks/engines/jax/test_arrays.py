import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bisect_hooks.core.sketch import projection
from bisect_hooks.core.tap import HOST
from bisect_hooks.engines.jax.arrays import JAX, Unpadded


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_and_sketches_are_the_same_wherever_they_are_made(monkeypatch, backend, dtype):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    batch = jnp.asarray(np.random.default_rng(0).standard_normal((2, 8, 24)), dtype)
    values, host = Unpadded(batch, 1, 5), np.asarray(batch)[1, :5]
    for rows in (None, np.array([0, 4])):
        np.testing.assert_array_equal(JAX.take(values, rows), HOST.take(host, rows))
    matrix = projection(24)
    np.testing.assert_allclose(JAX.project(values, matrix), HOST.project(host, matrix), atol=1e-5)
