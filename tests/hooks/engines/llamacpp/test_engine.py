import gguf
import numpy as np
import pytest

from bisect_cli.case.types import Prompt
from tests import ggufs
from tests.conformance import LLAMA_TENSORS, check_engine

pytestmark = pytest.mark.environment
LONG = Prompt(token_ids=tuple(range(5, 75)))  # from 32 tokens on, BLAS takes over the matrix products


def assert_agrees(report, tensors=LLAMA_TENSORS):
    assert report.verdict == "agree", report.summary
    assert report.coverage.referee == "the built-in decoder"
    assert set(tensors) <= set(report.coverage.tensors)


@pytest.mark.parametrize("flash", [True, False])
def test_it_conforms_with_flash_attention_on_and_off(pool, llama, healthy, flash):
    check_engine(ggufs.side(healthy, flash_attn=flash), llama, pool=pool)


@pytest.mark.parametrize(
    "settings",
    [{"n_batch": 64, "n_ubatch": 16}, {"n_ubatch": 1, "n_ctx": 512}, {"cache_type_k": "bf16"}],
    ids=str,
)
def test_sizes_of_batches_and_a_float_cache_change_nothing(compare, llama, healthy, settings):
    assert_agrees(compare(llama, healthy, [LONG], **settings))


def test_prompts_of_one_batch_keep_their_own_rows_and_cache(compare, llama, healthy):
    prompts = [Prompt(token_ids=tuple(range(n, 3 * n)), batch="one") for n in (3, 5)]
    assert_agrees(compare(llama, healthy, prompts, n_ubatch=4))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return ggufs.checkpoint(tmp_path_factory.mktemp("wide"), **ggufs.WIDE)


@pytest.mark.parametrize(("keys", "values"), [("q8_0", "q8_0"), ("q4_0", "q5_1")])
def test_a_quantised_cache_is_read_back_with_its_rotation_undone(compare, wide, tmp_path, keys, values):
    file = ggufs.make_gguf(wide, tmp_path / "model.gguf")
    assert_agrees(compare(wide, file, flash_attn=True, cache_type_k=keys, cache_type_v=values))


@pytest.mark.parametrize("type", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_a_healthy_file_of_each_type_agrees(compare, wide, tmp_path, type):
    report = compare(wide, ggufs.make_gguf(wide, tmp_path / "model.gguf", type), [LONG])
    assert_agrees(report)
    assert report.impact.kl > 0


@pytest.mark.parametrize(
    ("family", "own"),
    [
        *[("qwen2", "gate"), ("qwen3", "q_norm"), ("gemma", "gate"), ("gemma2", "post_attn_norm")],
        *[
            ("gemma3", "k_norm"),
            ("phi3", "gate"),
            ("gpt2", "act"),
            ("mixtral", "router"),
            ("qwen3_moe", "router"),
        ],
    ],
)
def test_each_architecture_agrees_with_its_checkpoint(compare, tmp_path, family, own):
    source = ggufs.checkpoint(tmp_path / family, family)
    report = compare(source, ggufs.make_gguf(source, tmp_path / "model.gguf"))
    assert_agrees(report, ("embed", "q", "k_cache", "v_cache", "attn", "out", own))
    assert [d.key for d in report.differences if d.kind == "config"] == []


def test_an_architecture_that_the_decoder_lacks_is_compared_by_its_weights_and_by_drift(
    compare, llama, tmp_path
):
    def as_xverse(conversion):
        conversion.architecture = "xverse"
        conversion.metadata = {key.replace("llama.", "xverse."): v for key, v in conversion.metadata.items()}

    def spoiled(conversion):
        as_xverse(conversion)
        conversion.tensors["blk.2.ffn_down.weight"] *= np.float32(3)

    a, b = (ggufs.make_gguf(llama, tmp_path / f"{f.__name__}.gguf", change=f) for f in (as_xverse, spoiled))
    assert compare(a, a, flash_attn=False).verdict == "agree"
    first = compare(a, b).first
    assert (first.stage, first.layer, first.tensor) == ("weights", 2, "ffn_down")
    first = compare(a, a, **{"config.rope.freq_base": 5e5}).first
    assert (first.layer, first.tensor, first.method) == (0, "q_rope", "drift")


def test_a_file_with_a_scale_that_the_decoder_lacks_is_not_replayed(compare, llama, tmp_path):
    def scaled(conversion):
        conversion.tensors["blk.1.ffn_down.scale"] = np.array([2], np.float32)

    file = ggufs.make_gguf(llama, tmp_path / "scaled.gguf", change=scaled)
    report = compare(file, file, flash_attn=False)
    assert (report.verdict, report.coverage.referee) == ("agree", None), report.summary
    assert "ffn_down" in report.coverage.tensors
    assert any("ffn_down.scale" in note.message for note in report.not_checked)


def test_a_split_file_is_read_whole(compare, llama, healthy, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=20)
    conversion = ggufs.convert(llama)
    for key, value in conversion.metadata.items():
        {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)](key, value)
    for name, values in conversion.tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_agrees(compare(tmp_path / "model-00001-of-00002.gguf", healthy))
