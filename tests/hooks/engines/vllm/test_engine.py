"""Each class starts vLLM once."""

import shutil
from pathlib import Path

import pytest

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.errors import NoVerdict
from bisect_cli.record import one_side as record
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import Request, Site, Watch
from tests.checkpoints import make_checkpoint
from tests.conformance import check_engine
from tests.environments import environment, interpreter

pytestmark = pytest.mark.environment

LLAMA = {"num_hidden_layers": 2, "head_dim": 32, "architectures": ["LlamaForCausalLM"]}
SMALL = {"dtype": "float32", "block_size": 32, "max_num_batched_tokens": 48, "max_num_seqs": 4}


@pytest.fixture(scope="class")
def pool():
    with Pool(cache=False) as pool:
        yield pool


def on_vllm(folder, **settings):
    python = str(interpreter(environment("vllm")))
    return {"engine": "vllm", "model": str(folder), "python": python, **SMALL, **settings}


def prompt(length, first=3, **place):
    return Prompt(token_ids=(first, *(5 + 7 * n % 113 for n in range(length - 1))), **place)


def compare(pool, settings, *prompts):
    trusted = Side("a", {"engine": "jax", "model": settings["model"]})
    return compare_in(pool, Case(trusted, Side("b", settings), prompts, Options(steps=4)))


def agrees(report):
    assert report.verdict == "agree", report.summary
    assert report.coverage.cache and report.coverage.weights
    assert not report.coverage.unpaired and not report.warnings


def where(report):
    assert report.verdict == "diverge", report.summary
    first = report.first
    return first.request, first.step, first.layer, first.tensor, first.position


class TestLlama:
    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, tmp_path_factory):
        return on_vllm(make_checkpoint(tmp_path_factory.mktemp("llama"), **LLAMA), enforce_eager=True)

    def test_it_conforms(self, pool, settings):
        check_engine(settings, settings["model"], pool=pool)

    def test_a_batch_agrees_though_cut_into_chunks_and_pages(self, pool, settings):
        lengths = {3: 70, 4: 1, 5: 33}
        agrees(compare(pool, settings, *(prompt(n, first, batch="one") for first, n in lengths.items())))

    def test_a_series_reuses_its_prefix_and_a_new_run_does_not(self, pool, settings):
        ids = prompt(70).token_ids
        job = Job(tuple(Request(index, (ids,), 1, series="one") for index in range(2)), Watch())
        for _ in range(2):
            trace = pool.runner(Side("b", settings)).record(job)
            assert [trace.read(Site(index, 0, 0, 0, "out")).positions[0] for index in range(2)] == [0, 64]
            assert trace.read(Site(1, 0, 0, 0, "k_cache")).held.tolist() == list(range(70))
        agrees(compare(pool, settings, prompt(70, series="one"), prompt(75, series="one")))

    def test_a_misspelt_argument_is_refused_with_the_nearest(self, pool, settings):
        with pytest.raises(NoVerdict, match="Did you mean max_model_len"):
            compare(pool, settings | {"max_model_length": 64}, prompt(5))

    def test_an_argument_that_forces_the_second_runner_is_refused(self, pool, settings):
        with pytest.raises(NoVerdict, match="cannot follow a run with watermark_config"):
            compare(pool, settings | {"watermark_config.key": 1}, prompt(5))


class TestAnotherConfigAndTokenizer:
    CHANGES = (("rope_theta", 100.0), ("rope_scaling", {"rope_type": "linear", "factor": 2.0}))

    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, tmp_path_factory):
        words = tmp_path_factory.mktemp("words")
        shipped = environment("vllm").glob("lib/*/site-packages/mistral_common/data/tekken_240718.json")
        shutil.copy(next(shipped), words / "tekken.json")
        folder = make_checkpoint(tmp_path_factory.mktemp("llama"), **LLAMA, eos_token_id=7)
        changes = {f"config.{key}": value for key, value in cls.CHANGES}
        return on_vllm(folder, enforce_eager=True, tokenizer=str(words), tokenizer_mode="mistral", **changes)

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
    def settings(cls, tmp_path_factory):
        config = {**LLAMA, "architectures": ["Gemma3ForCausalLM"], "num_key_value_heads": 1}
        folder = make_checkpoint(tmp_path_factory.mktemp("gemma"), "gemma3", **config)
        return on_vllm(folder, enforce_eager=True, tensor_parallel_size=2, dtype="bfloat16")

    def test_gemma_agrees_with_a_window_a_shared_head_and_a_reused_prefix(self, pool, settings):
        agrees(compare(pool, settings, prompt(70, series="one"), prompt(130, series="one")))

    def test_each_rank_gives_its_own_channels(self, pool, settings):
        trace = pool.runner(Side("b", settings)).record(Job((Request(0, ((5, 6),), 1),), Watch()))
        for tensor, starts in (("q", [0, 64]), ("gate", [0, 48])):
            assert [piece.shard.start for piece in trace.pieces(Site(0, 0, 0, 0, tensor))] == starts


def test_a_mixture_of_experts_agrees_and_its_router_is_read(pool, tmp_path):
    folder = make_checkpoint(tmp_path, "mixtral", **{**LLAMA, "architectures": ["MixtralForCausalLM"]})
    report = compare(pool, on_vllm(folder, enforce_eager=True), prompt(20))
    agrees(report)
    assert "router" in report.coverage.tensors


class TestFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, tmp_path_factory):
        # The variable makes vLLM trace the model as usual, but spares the minutes that C++ would take.
        own = {"env.PYTHONPATH": str(Path(__file__).parent), "env.VLLM_CPU_CI_ENV": "1"}
        folder = make_checkpoint(tmp_path_factory.mktemp("llama"), **LLAMA)
        return on_vllm(folder, worker_cls="faulty_worker.FaultyWorker", **own)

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
        monkeypatch.setattr(record, "Pool", lambda *arguments: pool)  # the last test: it ends the pool
        record.record_side(Side("b", settings), [prompt(6)], Options(steps=2), tmp_path / "b", None)
        case = Case(Side("a", {"engine": "jax", "model": settings["model"]}), Side("b", trace=tmp_path / "b"))
        with Pool(cache=False) as another:
            assert where(compare_in(another, case))[3] == "logits"
