import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bisect_hooks.core.formats import bfloat16_bits, coarsest, is_format, round_to, roundoff, widen

NORMAL = np.random.default_rng(0).uniform(0.1, 200, 5000).astype(np.float32)


def test_bfloat16_rounds_as_ml_dtypes_does_at_ties_and_at_the_ends():
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([upper + low for low in (0, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(np.float32)
    with np.errstate(all="ignore"):
        assert_array_equal(widen(bfloat16_bits(values)), values.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("tf32", np.float16), ("float8_e4m3", ml_dtypes.float8_e4m3fn), ("float8_e5m2", ml_dtypes.float8_e5m2)],
)
def test_a_format_rounds_as_the_type_with_its_mantissa(name, dtype):
    assert_array_equal(round_to(NORMAL, name), NORMAL.astype(dtype).astype(np.float32))
    assert 0.8 < np.max(np.abs(round_to(NORMAL, name) / NORMAL - 1)) / roundoff(name) <= 1


def test_each_group_has_its_own_scale_and_zeros_stay_zero():
    values = np.array([[7, 2.4, 0, 0, 70, -24, 5]], np.float32)
    np.testing.assert_allclose(round_to(values, "int4/2"), [[7, 2, 0, 0, 70, -20, 5]], rtol=1e-6)
    assert_array_equal(round_to(values, "int4/row"), [[10, 0, 0, 0, 70, -20, 0]])


def test_formats_are_known_by_name_and_ordered_by_roundoff():
    assert list(map(is_format, ["int8/row", "int4/32", "int4", "int4/0", "half"])) == [
        True,
        True,
        *[False] * 3,
    ]
    assert (coarsest(["float16", "bfloat16", "float32"]), coarsest([])) == ("bfloat16", "float32")
    assert coarsest(["bfloat16", "int8/32"]) == coarsest(["int8/32", "bfloat16"]) == "int8/32"
