"""Unedited MaxText. Every configuration compiles for many seconds, so each test gets all it can from its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bisect_cli
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.errors import NoVerdict
from bisect_cli.workers.pool import Pool
from tests.checkpoints import make_checkpoint
from tests.conformance import LLAMA_TENSORS, check_engine
from tests.environments import environment, interpreter

pytestmark = pytest.mark.environment

EXAMPLES = Path(__file__).parents[4] / "examples"
GEMMA_TENSORS = (*LLAMA_TENSORS, "q_norm", "k_norm", "post_attn_norm", "post_mlp_norm")
FOURTEEN = Prompt(token_ids=tuple(range(40, 54)))
OWN_FILE = """
base_config: base.yml
model_name: llama3.1-8b
override_model_config: true
per_device_batch_size: 2
max_prefill_predict_length: 32
max_target_length: 48
"""


def maxtext(release="maxtext"):
    return {"engine": "maxtext", "python": str(interpreter(environment(release))), "hardware": "cpu"}


def decoder(model):
    return Side("a", {"engine": "jax", "model": str(model)})


def gemma(folder, layers, window):
    sizes = {"num_hidden_layers": layers, "sliding_window": window}
    return make_checkpoint(folder, "gemma3", sliding_window_pattern=6, query_pre_attn_scalar=16, **sizes)


def place(report):
    first = report.first
    return first and (first.side, first.request, first.stage, first.step, first.layer, first.tensor)


@pytest.fixture(scope="module")
def small_gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "small-gemma3"
    subprocess.run([sys.executable, EXAMPLES / "make_small_gemma3.py", folder], check=True)
    return folder


def test_a_long_cache_breaks_gemmas_mask_at_once_and_a_short_one_past_the_window(small_gemma):
    case = build_case(
        Arguments(shutil.copy(EXAMPLES / "long-cache.toml", small_gemma.parent), shared=maxtext())
    )
    with Pool(cache=False) as pool:
        report = compare_in(pool, case)
        assert place(report) == ("b", 0, "decode", 1, 0, "attn"), report.summary
        assert report.causes[0].kind == "mask"
        assert "-b max_target_length=2048 -b max_prefill_predict_length=1024" in report.causes[0].advice
        assert {(found.layer, found.tensor) for found in report.findings} <= {(n, "attn") for n in range(5)}
        assert {"k_cache", "v_cache"} <= set(report.coverage.tensors)

        short = Side("b", case.a.settings)
        report = compare_in(
            pool, Case(decoder(small_gemma), short, (Prompt(length=1000),), Options(steps=64))
        )
        assert (report.first.side, report.first.tensor) == ("b", "attn"), report.summary
        assert report.first.position >= 1024


def test_scanned_gemma_keeps_every_engines_promises_and_refuses_what_does_not_fit(tmp_path):
    model = gemma(tmp_path, layers=13, window=16)  # two turns of the scan, and a layer left over
    settings = maxtext() | {"model": str(model), "dtype": "float32", "scan_layers": True}
    settings |= {"max_prefill_predict_length": 16, "max_target_length": 32}
    with Pool(cache=False) as pool:
        check_engine(settings, model, GEMMA_TENSORS, pool, watched_atol=1e-4)
        for prompts, steps, way_out in [
            ([Prompt(token_ids=(5,) * 17)], 2, "more than max_prefill_predict_length=16"),
            ([Prompt(token_ids=(5,))], 18, "max_target_length of 33"),
            ([Prompt(token_ids=(5,), batch="both")] * 2, 2, "Raise per_device_batch_size"),
        ]:
            with pytest.raises(NoVerdict, match=way_out):
                compare_in(
                    pool, Case(Side("a", settings), Side("b", settings), tuple(prompts), Options(steps))
                )


def test_a_users_own_file_and_orbax_checkpoint_give_the_referee_its_model(tmp_path, small_gemma):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    model = make_checkpoint(tmp_path / "llama", rope_theta=5e5, rms_norm_eps=1e-5, rope_scaling=scaling)
    script = Path(__file__).with_name("save_orbax.py")
    subprocess.run([maxtext()["python"], script, model, tmp_path / "items"], check=True)
    (tmp_path / "mine.yml").write_text(OWN_FILE)
    words = {"base_emb_dim": 64, "base_mlp_dim": 96, "base_num_decoder_layers": 4, "vocab_size": 128}
    words |= {"base_num_query_heads": 4, "base_num_kv_heads": 2, "head_dim": 16, "quantize_kvcache": True}
    words |= {"load_parameters_path": str(tmp_path / "items")}
    words |= {"tokenizer_path": str(small_gemma / "tokenizer.model")}
    batch = [{"text": text, "batch": "both"} for text in ("The capital of France is", "The dog")]

    report = bisect_cli.assert_agree(
        tmp_path / "mine.yml", model, a_settings=maxtext() | words, prompts=batch, steps=6, cache=False
    )
    assert report.coverage.referee == "the built-in decoder"
    assert not [difference for difference in report.differences if difference.kind == "config"]
    assert report.warnings == []


def test_a_least_timescale_and_a_prefill_in_8_bits_are_no_faults(tmp_path):
    scaling = {"rope_type": "linear", "factor": 2.0}
    model = make_checkpoint(tmp_path, head_dim=256, num_hidden_layers=2, rope_scaling=scaling)
    settings = maxtext() | {"model": str(model), "max_prefill_predict_length": 16, "max_target_length": 32}
    settings |= {"rope_min_timescale": 2, "rope_max_timescale": 20_000, "rope_linear_scaling_factor": 1.0}
    side = Side("b", settings | {"quantize_kvcache": True})
    with Pool(cache=False) as pool:
        report = compare_in(pool, Case(decoder(model), side, (FOURTEEN,), Options(steps=4)))
    assert report.verdict == "agree", report.summary
    assert not [difference for difference in report.differences if difference.kind == "config"]


def test_a_prefill_in_4_bits_is_disclosed_and_the_rest_can_be_judged_without_it(tmp_path):
    model = make_checkpoint(tmp_path, num_hidden_layers=2)
    settings = maxtext() | {"model": str(model), "max_prefill_predict_length": 16, "max_target_length": 32}
    side = Side("b", settings | {"quantize_kvcache": True, "kv_quant_dtype": "int4"})
    with Pool(cache=False) as pool:
        report = compare_in(pool, Case(decoder(model), side, (FOURTEEN,), Options(steps=4)))
        print("DEBUG", report.summary, report.impact.kl, [(f.tensor, f.worst_error) for f in report.findings])
        assert {(found.stage, found.tensor) for found in report.findings} <= {("prefill", "attn")}
        assert any("--ignore attn" in note.message for note in report.not_checked)
        rest = Options(steps=4, ignore=("attn",))
        report = compare_in(pool, Case(decoder(model), side, (FOURTEEN,), rest))
    assert report.verdict == "agree", report.summary


def test_the_newest_release_is_right_with_a_long_cache_until_a_second_request_wraps_the_ring(tmp_path):
    model = gemma(tmp_path, layers=6, window=8)
    settings = maxtext("maxtext-newest") | {"model": str(model), "dtype": "float32"}
    side = Side("b", settings | {"max_prefill_predict_length": 32, "max_target_length": 48})
    prompts = tuple(Prompt(token_ids=ids, series="one") for ids in ((5, 17, 33, 9, 64), (40, 7, 90)))
    with Pool(cache=False) as pool:
        report = compare_in(pool, Case(decoder(model), side, prompts[:1], Options(steps=12)))
        assert report.verdict == "agree", report.summary
        report = compare_in(pool, Case(decoder(model), side, prompts, Options(steps=12)))
    # The first request left 5 of the ring's 16 slots.
    assert place(report) == ("b", 1, "decode", 6, 0, "attn"), report.summary


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_prefill_predict_length": 4096}, "max_target_length=2048 leaves no room"),
        ({"scan_layer": False}, "Did you mean scan_layers"),
        ({"run_name": "${oc.env:PATH}"}, "oc.env"),
        ({"base_emb_dim": 64}, "another hidden than the checkpoint"),
    ],
)
def test_senseless_settings_are_refused_with_the_way_out(small_gemma, settings, message):
    with pytest.raises(NoVerdict, match=message) as refusal:
        bisect_cli.run(small_gemma, settings=maxtext() | settings, cache=False)
    assert refusal.value.refused
