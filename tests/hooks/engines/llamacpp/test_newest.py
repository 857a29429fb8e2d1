"""The newest llama-cpp-python's build takes minutes to compile, so these wait for BISECT_TEST_LLAMACPP_NEWEST=1."""

import os

import pytest

from bisect_cli.case.types import Prompt
from tests import ggufs
from tests.conformance import check_engine

pytestmark = [
    pytest.mark.environment,
    pytest.mark.skipif(
        os.environ.get("BISECT_TEST_LLAMACPP_NEWEST") != "1", reason="set BISECT_TEST_LLAMACPP_NEWEST=1"
    ),
]


@pytest.fixture(scope="module")
def library():
    return str(ggufs.newest() / "lib")


@pytest.mark.parametrize("flash", [True, False])
def test_it_conforms(pool, llama, healthy, library, flash):
    check_engine(ggufs.side(healthy, library=library, flash_attn=flash), llama, pool=pool)


def test_a_prompt_in_several_passes_keeps_its_positions(compare, llama, healthy, library):
    report = compare(llama, healthy, [Prompt(token_ids=tuple(range(5, 45)))], library=library, n_ubatch=16)
    assert (report.verdict, report.warnings) == ("agree", []), report.summary


def test_a_rotated_cache_is_turned_back_by_the_size_that_the_state_gives(compare, tmp_path, library):
    wide = ggufs.checkpoint(tmp_path / "wide", **ggufs.WIDE, head_dim=128)
    file = ggufs.make_gguf(wide, tmp_path / "model.gguf")
    report = compare(wide, file, library=library, flash_attn=True, cache_type_k="q8_0", cache_type_v="q8_0")
    assert report.verdict == "agree", report.summary
    assert {"k_cache", "v_cache"} <= set(report.coverage.tensors)


def test_a_wrong_rope_base_is_found_in_the_first_layer(compare, llama, healthy, library):
    report = compare(llama, healthy, library=library, **{"config.rope.freq_base": 500000})
    assert (report.first.layer, report.first.tensor) == (0, "q_rope")
    assert "rope" in [cause.kind for cause in report.causes]
