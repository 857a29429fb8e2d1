import numpy as np
import pytest
import torch

from bisect_hooks.core.formats import round_to
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.reference.placement import place, with_placements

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


PARTS = {
    name: (size * RANDOM.normal(size=(rows, 64))).astype(np.float32)
    for name, rows, size in (("qkv", 128, 1.0), ("gate", 64, 1.0), ("decay", 4, 0.01), ("other", 64, 1.0))
}
APART = {name: torch.tensor(values) for name, values in PARTS.items()}


@pytest.mark.parametrize("format", ["int8/32", "int4/32", "int3/16"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_matrix_that_fuses_several_of_the_checkpoints_is_placed_in_each(format, interleaved):
    fused = np.concatenate([PARTS["qkv"], PARTS["gate"], PARTS["decay"]])
    fused = np.random.default_rng(1).permutation(fused) if interleaved else fused
    placements = list(place(Weight(round_to(fused, format), format), APART))
    assert sorted(each.parameter for each in placements) == ["decay", "gate", "qkv"]
    for each in placements:
        values = with_placements(APART[each.parameter], [each]).numpy()
        assert np.array_equal(values, round_to(PARTS[each.parameter], format))


def placed(*parts, format="int4/32"):
    return {each.parameter for each in place(Weight(round_to(np.concatenate(parts), format), format), APART)}


def with_row_times(values, factor):
    values = values.copy()
    values[3] *= factor
    return values


def test_a_few_small_rows_are_not_taken_for_those_of_a_large_part():
    assert placed(PARTS["qkv"], PARTS["decay"], format="int3/16") == {"qkv", "decay"}


@pytest.mark.parametrize("spoil", [lambda w: 1.2 * w, lambda w: 3 * w, lambda w: with_row_times(w, 1.6)])
def test_only_the_wrong_part_of_a_fused_matrix_is_left_out(spoil):
    assert placed(PARTS["qkv"], spoil(PARTS["gate"]), PARTS["decay"]) == {"qkv", "decay"}
    assert placed(spoil(PARTS["qkv"]), PARTS["gate"], PARTS["decay"]) == {"gate", "decay"}


def test_a_wrong_row_is_not_placed_though_every_column_is_near():
    assert placed(PARTS["gate"]) == {"gate"}
    assert not placed(with_row_times(PARTS["gate"], 0))
