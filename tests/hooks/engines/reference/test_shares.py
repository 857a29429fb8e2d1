"""What the ranks compute, and how they notice that their copies of a checkpoint differ."""

import numpy as np
import pytest

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import bfloat16_bits, widen
from bisect_hooks.core.products import Matrix, dividing, weight_product
from bisect_hooks.core.tensorfile import TensorFile, write_tensors
from bisect_hooks.engines.reference import shares
from bisect_hooks.engines.reference.copies import layers_digest, sample_digest
from bisect_hooks.engines.reference.shares import Multiplier, Share, cut, joined

WEIGHT = np.random.default_rng(0).standard_normal((301, 256), np.float32)


def checkpoint(folder, weights):
    folder.mkdir()
    write_tensors(folder / "model.safetensors", weights, {})
    return folder


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("roundings", [(), ("bfloat16",)])
def test_three_shares_from_another_copy_make_the_whole_product(tmp_path, monkeypatch, transposed, roundings):
    monkeypatch.setattr(shares, "_BLOCK", 10_000)
    own, other = (checkpoint(tmp_path / name, {"weight": WEIGHT}) for name in ("own", "other"))
    stored = TensorFile(own / "model.safetensors")["weight"]
    weight = stored.T if transposed else stored
    rows = np.random.default_rng(1).standard_normal((2, 5, weight.shape[1]), np.float32)

    def in_three(rows, matrix):
        whole = Share(rows, matrix)
        return joined(whole, map(Multiplier(other).product, cut(whole, 3)))

    with dividing(own, in_three):
        product = weight_product(rows, weight, roundings, lambda: pytest.fail("it was not divided"))
    used = widen(bfloat16_bits(np.array(weight))) if roundings else weight
    np.testing.assert_allclose(product, rows @ used.T, atol=1e-4)


def test_a_share_of_anything_but_floats_is_refused(tmp_path):
    multiplier = Multiplier(checkpoint(tmp_path / "own", {"weight": WEIGHT}))
    matrix = Matrix("model.safetensors", 0, (1, 1), (8, 8), "object", ())
    with pytest.raises(Refusal, match="no floats"):
        multiplier.product(Share(np.ones((1, 1), np.float32), matrix))


def test_one_damaged_value_shows_in_its_layers_digest_and_other_weights_in_the_sample(tmp_path):
    damaged = WEIGHT.copy()
    damaged[200, 7] += 1
    good, bad, tuned = (
        checkpoint(tmp_path / name, {"layers.0.experts.1.up": WEIGHT, "layers.1.experts.0.up": second})
        for name, second in (("good", WEIGHT), ("bad", damaged), ("tuned", WEIGHT * 1.01))
    )
    assert sample_digest(good) == sample_digest(bad) != sample_digest(tuned)
    assert layers_digest(good, [0, None]) == layers_digest(bad, [0, None])
    assert layers_digest(good, [1]) != layers_digest(bad, [1])
