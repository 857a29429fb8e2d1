import numpy as np
import pytest

from bisect_hooks.core.formats import has_ties
from tests import ggufs


def test_only_a_row_with_a_value_halfway_between_two_steps_has_a_tie():
    rows = np.array([[127, 40.5, 0], [127, 40.49, 0], [0, 0, 0]], np.float32) * np.float32(0.013)
    assert has_ties(rows, "int8/32").tolist() == [True, False, False]


@pytest.mark.environment
def test_a_float16_cache_brings_no_warning_about_a_float16_model(compare, llama, tmp_path):
    def enlarge(conversion):
        conversion.tensors["token_embd.weight"] *= np.float32(1e4)

    file = ggufs.make_gguf(llama, tmp_path / "model.gguf", change=enlarge)
    report = compare(file, file, flash_attn=False)
    assert (report.verdict, report.headroom) == ("agree", [])
