import json

import numpy as np
import pytest

from bisect_hooks.core.spec import LayerSpec, Rope, Spec
from bisect_hooks.core.types import Description, Origin, Output, Request
from bisect_hooks.core.wire import from_json, to_json


def test_nested_types_come_back_equal():
    spec = Spec(
        "llama", 9, 8, 2, 1, 4, 16, (LayerSpec(8, Rope(1e4, 4, long_factors=(1.5,))), LayerSpec()), 0.5
    )
    description = Description("x", spec, origins={"logits": Origin("head")}, stop_ids=(2,))
    assert from_json(Description, json.loads(json.dumps(to_json(description)))) == description


def test_numpy_and_numbers_that_are_not_finite_become_strict_json():
    text = json.dumps(to_json([np.int64(3), np.float32("inf"), float("nan"), np.arange(2)]), allow_nan=False)
    assert text == "[3, null, null, [0, 1]]"


def test_a_later_releases_field_is_skipped_and_a_whole_number_is_a_float():
    assert from_json(Output, {"tokens": [1], "logprobs": [0], "new": 1}) == Output((1,), (0.0,))


@pytest.mark.parametrize("steps", [True, "3", 1.0, None, 2**63])
def test_a_value_of_the_wrong_type_is_named(steps):
    with pytest.raises(ValueError, match="request.steps"):
        from_json(Request, {"index": 0, "sequences": [[1]], "steps": steps})


def test_a_missing_field_is_named():
    with pytest.raises(ValueError, match="has no sequences"):
        from_json(Request, {"index": 0, "steps": 1})
