"""Each class starts vLLM once."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from benchmarks.accuracy.suites.vllm import lfm2, qwen3_5
from bisect_cli.case.types import Case, Options, Side
from bisect_cli.compare import compare_in
from bisect_cli.errors import NoVerdict
from bisect_cli.recording import one_side as record
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import Request, Site, Watch
from tests.batched_engines import LLAMA, agrees, check_prefix_reuse, compare, prompt, where
from tests.checkpoints import make_checkpoint
from tests.conformance import check_engine
from tests.environments import environment, interpreter

pytestmark = pytest.mark.environment

SMALL = {"dtype": "float32", "block_size": 32, "max_num_batched_tokens": 48, "max_num_seqs": 4}
FIRST_RUNNER, NEWEST = "vllm", "vllm-newest"  # environments
HERE = str(Path(__file__).parent)


@pytest.fixture(scope="class", params=[FIRST_RUNNER, NEWEST])
def release(request):
    return request.param


def on_vllm(release, folder, **settings):
    python = str(interpreter(environment(release)))
    return {"engine": "vllm", "model": str(folder), "python": python, **SMALL, **settings}


class TestLlama:
    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, release, tmp_path_factory):
        return on_vllm(
            release, make_checkpoint(tmp_path_factory.mktemp("llama"), **LLAMA), enforce_eager=True
        )

    def test_it_conforms(self, pool, settings):
        check_engine(settings, settings["model"], pool=pool)

    def test_a_batch_agrees_though_cut_into_chunks_and_pages(self, pool, settings):
        lengths = {3: 70, 4: 1, 5: 33}
        agrees(compare(pool, settings, *(prompt(n, first, batch="one") for first, n in lengths.items())))

    def test_a_series_reuses_its_prefix_and_a_new_run_does_not(self, pool, settings):
        check_prefix_reuse(pool, settings, reused=64)

    def test_a_misspelt_argument_is_refused_with_the_nearest(self, pool, settings):
        with pytest.raises(NoVerdict, match="Did you mean max_model_len"):
            compare(pool, settings | {"max_model_length": 64}, prompt(5))


class TestAnotherConfigAndTokenizer:
    CHANGES = (("rope_theta", 100.0), ("rope_scaling", {"rope_type": "linear", "factor": 2.0}))

    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, tmp_path_factory):
        words = tmp_path_factory.mktemp("words")
        shipped = environment(NEWEST).glob("lib/*/site-packages/mistral_common/data/tekken_240718.json")
        shutil.copy(next(shipped), words / "tekken.json")
        folder = make_checkpoint(tmp_path_factory.mktemp("llama"), **LLAMA, eos_token_id=7)
        changes = {f"config.{key}": value for key, value in cls.CHANGES}
        return on_vllm(
            NEWEST, folder, enforce_eager=True, tokenizer=str(words), tokenizer_mode="mistral", **changes
        )

    def test_rope_can_be_overridden_in_the_checkpoints_own_words(self, pool, settings, tmp_path):
        edited = make_checkpoint(tmp_path, **LLAMA, eos_token_id=[2, 7], **dict(self.CHANGES))
        sides = Side("a", {"engine": "jax", "model": str(edited)}), Side("b", settings)
        report = compare_in(pool, Case(*sides, (prompt(12),), Options(steps=2)))
        assert report.verdict == "agree", report.summary

    def test_the_tokenizers_end_token_stops_the_text_as_well_as_the_configs(self, pool, settings):
        assert pool.runner(Side("b", settings)).describe().stop_ids == (2, 7)

    def test_mistrals_own_tokenizer_reads_text_and_chats(self, pool, settings):
        runner = pool.runner(Side("b", settings))
        text, chat = runner.encode(["Hello world", [{"role": "user", "content": "Hello world"}]])
        assert runner.pieces(text) == ["<s>", "Hello", " world"]
        assert runner.pieces(chat) == ["<s>", "[INST]", "Hello", " world", "[/INST]"]


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, release, tmp_path_factory):
        config = {**LLAMA, "architectures": ["Gemma3ForCausalLM"], "num_key_value_heads": 1}
        folder = make_checkpoint(tmp_path_factory.mktemp("gemma"), "gemma3", **config)
        return on_vllm(release, folder, enforce_eager=True, tensor_parallel_size=2, dtype="bfloat16")

    def test_gemma_agrees_with_a_window_a_shared_head_and_a_reused_prefix(self, pool, settings):
        agrees(compare(pool, settings, prompt(70, series="one"), prompt(130, series="one")))

    def test_each_rank_gives_its_own_channels(self, pool, settings):
        trace = pool.runner(Side("b", settings)).record(Job((Request(0, ((5, 6),), 1),), Watch()))
        for tensor, starts in (("q", [0, 64]), ("gate", [0, 48])):
            assert [piece.shard.start for piece in trace.pieces(Site(0, 0, 0, 0, tensor))] == starts


def test_a_mixture_of_experts_agrees_and_its_router_is_read(pool, tmp_path):
    folder = make_checkpoint(tmp_path, "mixtral", **{**LLAMA, "architectures": ["MixtralForCausalLM"]})
    report = compare(pool, on_vllm(NEWEST, folder, enforce_eager=True), prompt(20))
    agrees(report)
    assert "router" in report.coverage.tensors


class TestFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, release, tmp_path_factory):
        # The variable makes vLLM trace the model as usual, but spares the minutes that C++ would take.
        own = {"env.PYTHONPATH": HERE, "env.VLLM_CPU_CI_ENV": "1"}
        folder = make_checkpoint(tmp_path_factory.mktemp("llama"), **LLAMA)
        return on_vllm(release, folder, worker_cls="faulty_worker.FaultyWorker", **own)

    def test_a_fault_of_the_compiled_model_alone_is_no_agreement(self, pool, settings):
        report = compare(pool, settings, prompt(6))
        assert where(report) == (0, 0, 1, "k_cache", 0)
        assert "watching" in [note.kind for note in report.warnings]

    def test_a_key_that_is_lost_from_the_second_page_is_found_by_position(self, pool, settings):
        assert where(compare(pool, settings, prompt(40, 102))) == (0, 2, 1, "k_cache", 34)

    def test_a_spoilt_prefix_is_found_in_the_request_that_reuses_it(self, pool, settings):
        report = compare(pool, settings, *[prompt(40, 101, series="one")] * 2)
        assert where(report) == (1, 0, 1, "v_cache", 3)

    def test_a_recorded_trace_carries_the_deployed_run(self, pool, settings, tmp_path, monkeypatch):
        monkeypatch.setattr(record, "Pool", lambda *arguments: nullcontext(pool))  # which stays open
        record.record_side(Side("b", settings), [prompt(6)], Options(steps=2), tmp_path / "b", None)
        case = Case(Side("a", {"engine": "jax", "model": settings["model"]}), Side("b", trace=tmp_path / "b"))
        with Pool(cache=False) as another:
            assert where(compare_in(another, case))[3] == "logits"


@pytest.mark.parametrize("format", ["int8_per_token_head", "fp8_per_token_head"])
def test_a_quantised_cache_is_read_and_a_value_lost_from_it_is_found(pool, tmp_path, format):
    own = {"env.PYTHONPATH": HERE, "worker_cls": "triton_worker.TritonWorker", "max_model_len": 64}
    folder = make_checkpoint(tmp_path, **LLAMA)
    settings = on_vllm(NEWEST, folder, enforce_eager=True, kv_cache_dtype=format, **own)
    agrees(compare(pool, settings, prompt(6)))
    assert where(compare(pool, settings, prompt(6, 103))) == (0, 1, 1, "v_cache", 2)


class TestHybrids:
    def test_the_fault_of_the_cpus_rope_kernel_is_found_in_eager_lfm2(self, pool, tmp_path):
        settings = on_vllm(NEWEST, lfm2(tmp_path), enforce_eager=True)
        report = compare(pool, settings, prompt(12), trusted="torch")
        assert where(report)[:4] == (0, 0, 1, "q_rope")
        assert (report.first.side, report.first.module) == ("b", "model.layers.1.self_attn")

    def test_lfm2_agrees_without_that_kernel_and_its_state_is_read(self, pool, tmp_path):
        native = {"compilation_config.custom_ops": ["all", "-rotary_embedding"]}
        settings = on_vllm(NEWEST, lfm2(tmp_path), enforce_eager=True, **native)
        report = compare(pool, settings, prompt(60, batch="one"), prompt(5, 4, batch="one"), trusted="torch")
        assert report.verdict == "agree", report.summary
        assert {"conv_state", "k_cache", "conv.in_proj", "feed_forward.w3"} <= set(report.coverage.tensors)

    def test_qwen3_5_agrees_and_its_recurrent_state_is_read(self, pool, tmp_path):
        settings = on_vllm(NEWEST, qwen3_5(tmp_path), enforce_eager=True, dtype="bfloat16")
        report = compare(pool, settings, prompt(12), trusted="torch")
        assert report.verdict == "agree", report.summary
        assert {"conv_state", "recurrent_state"} <= set(report.coverage.tensors)


class TestALaterRelease:
    @pytest.fixture
    def settings(self, tmp_path):
        folder = make_checkpoint(tmp_path, **LLAMA)
        return on_vllm(NEWEST, folder, enforce_eager=True, **{"env.PYTHONPATH": HERE})

    def test_it_gets_a_warning(self, pool, settings):
        report = compare(pool, settings | {"worker_cls": "later_worker.LaterWorker"}, prompt(6))
        [warning] = report.warnings
        assert (report.verdict, warning.kind) == ("agree", "release") and "vLLM 99.0" in warning.message

    def test_one_whose_rows_we_would_misread_is_refused(self, pool, settings):
        with pytest.raises(NoVerdict, match=r"vLLM 99\.0 does not run a batch in the way"):
            compare(pool, settings | {"worker_cls": "later_worker.ReorderingWorker"}, prompt(6))
