import numpy as np
import pytest
import torch

from bisect_hooks.core.formats import round_to
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.reference.quantized import place, with_placements

RANDOM = np.random.default_rng(0)
EXPERTS, OTHER = (RANDOM.normal(size=(3, 64, 32)).astype(np.float32) for _ in range(2))
PARAMETERS = {"other": torch.tensor(OTHER), "experts": torch.tensor(EXPERTS)}


@pytest.mark.parametrize(
    "stored",
    [
        lambda w: w[:, 32:],
        lambda w: w[:, np.arange(64).reshape(2, 32).T.ravel()],
        lambda w: w[:, :, ::-1],
        lambda w: w.swapaxes(1, 2),
    ],
    ids=["split", "rows permuted", "columns permuted", "transposed"],
)
def test_a_weight_is_placed_however_it_is_stored(stored):
    values = round_to(np.ascontiguousarray(stored(EXPERTS)), "int4/32")
    placements = list(place(Weight(values, "int4/32"), PARAMETERS))
    assert {each.parameter for each in placements} == {"experts"}
    assert np.array_equal(stored(with_placements(PARAMETERS["experts"], placements).numpy()), values)


def test_a_weight_that_its_format_does_not_explain_is_not_placed():
    assert not list(place(Weight(round_to(1.1 * EXPERTS, "int8/32"), "int8/32"), PARAMETERS))
