"""Each class starts SGLang once."""

from pathlib import Path

import pytest

from bisect_cli.errors import NoVerdict
from tests.batched_engines import LLAMA, agrees, check_prefix_reuse, compare, prompt, where
from tests.checkpoints import make_checkpoint
from tests.conformance import check_engine
from tests.environments import environment, interpreter

pytestmark = pytest.mark.environment

SMALL = {"dtype": "float32", "attention_backend": "torch_native", "chunked_prefill_size": 48}


def on_sglang(folder, **settings):
    python = str(interpreter(environment("sglang")))
    return {"engine": "sglang", "model": str(folder), "python": python, **SMALL, **settings}


class TestLlama:
    """With faults that only certain prompts bring on."""

    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, tmp_path_factory):
        hook = {"target_modules": ["model.layers.0"], "hook_factory": "faults:spoil_cache", "config": {}}
        own = {"env.PYTHONPATH": str(Path(__file__).parent), "forward_hooks": [hook]}
        return on_sglang(make_checkpoint(tmp_path_factory.mktemp("llama"), **LLAMA), **own)

    def test_a_batch_agrees_though_cut_into_chunks(self, pool, settings):
        lengths = {3: 70, 4: 1, 5: 33}
        agrees(compare(pool, settings, *(prompt(n, first, batch="one") for first, n in lengths.items())))

    def test_a_series_reuses_its_prefix_and_a_new_run_does_not(self, pool, settings):
        check_prefix_reuse(pool, settings, reused=69)

    def test_a_key_that_is_lost_is_found_by_position(self, pool, settings):
        assert where(compare(pool, settings, prompt(40, 102))) == (0, 2, 1, "k_cache", 34)

    def test_a_spoilt_prefix_is_found_in_the_request_that_reuses_it(self, pool, settings):
        report = compare(pool, settings, *[prompt(40, 101, series="one")] * 2)
        assert where(report) == (1, 0, 1, "v_cache", 3)

    def test_it_conforms(self, pool, settings):
        check_engine(settings, settings["model"], pool=pool)

    def test_an_argument_that_cannot_be_followed_is_refused(self, pool, settings):
        with pytest.raises(NoVerdict, match="cannot follow a run with pp_size"):
            compare(pool, settings | {"pp_size": 2}, prompt(5))


def test_qwen3_agrees_in_bfloat16_with_a_prefix_computed_twice(pool, tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3", **{**LLAMA, "architectures": ["Qwen3ForCausalLM"]})
    settings = on_sglang(folder, dtype="bfloat16")
    report = compare(pool, settings, prompt(20, batch="one"), prompt(9, batch="one"))
    agrees(report)
    assert {"q_rope", "k_rope"} <= set(report.coverage.tensors)


def test_a_scheduler_that_cannot_start_says_why(pool, tmp_path):
    settings = on_sglang(make_checkpoint(tmp_path, **LLAMA), dtype="bfloat16", kv_cache_dtype="fp8_e4m3")
    with pytest.raises(NoVerdict, match="fails with ValueError: CPU FP8 KV cache requires Intel AMX"):
        compare(pool, settings, prompt(5))
