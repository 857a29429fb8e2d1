import numpy as np
import pytest
from tokenizers import Tokenizer, models

from benchmarks.accuracy.architectures import make_architecture
from benchmarks.accuracy.mlx_configs import respelt
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.errors import NoVerdict
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.formats import widen
from tests.checkpoints import make_checkpoint
from tests.conformance import check_engine
from tests.environments import environment, interpreter

pytestmark = pytest.mark.environment


@pytest.fixture(scope="module")
def pool():
    with Pool(cache=False) as pool:
        yield pool


def on_mlx(folder, **settings):
    python = str(interpreter(environment("mlx")))
    return {"engine": "mlx", "model": str(folder), "python": python, "dtype": "float32", **settings}


def compare(pool, folder, lengths=(14,), steps=4, **settings):
    prompts = tuple(Prompt(token_ids=tuple(range(5, 5 + length))) for length in lengths)
    sides = Side("a", {"engine": "jax", "model": str(folder)}), Side("b", on_mlx(folder, **settings))
    return compare_in(pool, Case(*sides, prompts, Options(steps=steps)))


def where(report):
    assert report.verdict == "diverge", report.summary
    return report.first.layer, report.first.tensor, report.first.position, report.first.side


def test_llama_conforms_when_the_prompt_is_cut_into_chunks(pool, tmp_path):
    folder = make_checkpoint(tmp_path, num_hidden_layers=2)
    report = check_engine(on_mlx(folder, prefill_step_size=2), folder, pool=pool)
    assert report.coverage.weights and not report.coverage.unpaired


@pytest.mark.parametrize(
    ("family", "config", "tensors"),
    [
        ("gemma3", {}, {"q_norm", "post_attn_norm", "k_cache"}),  # a rotating cache, and heads before tokens
        ("qwen3", {"use_sliding_window": False, "head_dim": 16}, {"q_norm", "k_norm"}),  # tokens before heads
        ("phi3", {"sliding_window": None}, {"q", "k", "v", "gate", "up"}),  # fused projections
        ("mixtral", {"sliding_window": None}, {"router", "mlp_out"}),
    ],
)
def test_other_families_agree_even_with_as_many_tokens_as_heads(pool, tmp_path, family, config, tensors):
    report = compare(pool, make_checkpoint(tmp_path, family, num_hidden_layers=2, **config), (5, 14))
    assert report.verdict == "agree", report.summary
    assert tensors <= set(report.coverage.tensors) and not report.coverage.unpaired


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_quantised_weights_and_a_cache_quantised_on_the_way_make_no_fault(pool, tmp_path, dtype):
    folder = make_checkpoint(tmp_path, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    cache = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 15}
    report = compare(pool, folder, dtype=dtype, q_bits=8, q_group_size=32, **cache)
    assert report.verdict == "agree", report.summary
    assert report.coverage.cache and report.coverage.weights


def test_a_window_that_mlx_lm_ignores_is_found_where_it_first_matters(pool, tmp_path):
    report = compare(pool, make_checkpoint(tmp_path, "mistral", num_hidden_layers=2))
    assert where(report) == (0, "attn", 8, "b")


def test_max_kv_size_shows_as_the_first_position_that_the_ring_drops(pool, tmp_path):
    folder = make_checkpoint(tmp_path, "qwen2", num_hidden_layers=2, use_sliding_window=False)
    report = compare(pool, folder, (6,), 6, max_kv_size=8)
    assert where(report) == (0, "k_cache", 4, "b") and report.first.step == 3


def test_a_cache_that_cannot_be_quantised_is_refused(pool, tmp_path):
    with pytest.raises(NoVerdict, match="Change kv_bits or kv_group_size"):
        compare(pool, make_checkpoint(tmp_path, num_hidden_layers=1), kv_bits=8, quantized_kv_start=0)


def test_a_router_keeps_the_bits_that_its_model_asks_for(pool, tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1, decoder_sparse_step=1)
    weights = pool.runner(Side("b", on_mlx(folder, q_bits=4, q_group_size=32))).weights(0, ["router", "q"])
    assert (weights["router"].format, weights["q"].format) == ("int8/64", "int4/32")


def test_the_tokenizers_end_token_stops_the_text_as_well_as_the_configs(pool, tmp_path):
    folder = make_checkpoint(tmp_path, num_hidden_layers=1, eos_token_id=7)
    Tokenizer(models.WordLevel({"a": 0, "</s>": 1}, "a")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    assert pool.runner(Side("b", on_mlx(folder))).describe().stop_ids == (1, 7)


def test_code_that_an_override_names_needs_trust_too(pool, tmp_path):
    folder = make_checkpoint(tmp_path, num_hidden_layers=1, model_file=None)
    with pytest.raises(NoVerdict, match="names code to run"):
        compare(pool, folder, **{"config.model_file": "port.py"})


KEEPS_WIDE = """
from mlx_lm.models import llama

ModelArgs = llama.ModelArgs


class Model(llama.Model):
    cast_predicate = staticmethod(lambda path: "q_proj" not in path)
"""


def test_dtype_leaves_alone_what_the_model_keeps_from_a_cast(pool, tmp_path):
    folder = make_checkpoint(tmp_path, num_hidden_layers=1, model_file="own.py")
    (folder / "own.py").write_text(KEEPS_WIDE)
    side = Side("b", on_mlx(folder, dtype="float16", trust_remote_code=True))
    weights = pool.runner(side).weights(0, ["q", "k"])
    assert (weights["q"].format, weights["k"].format) == ("bfloat16", "float16")


SCALES_EXPERTS = """
def patch(model):
    block = model.layers[0].block_sparse_moe.switch_mlp
    block.up_proj = block.up_proj.to_quantized(16, 4, mode="nvfp4", global_scale=True)
"""


def test_experts_in_nvfp4_are_read_with_their_global_scale(pool, tmp_path):
    folder = make_checkpoint(tmp_path, "mixtral", num_hidden_layers=1)
    (tmp_path / "scale.py").write_text(SCALES_EXPERTS)
    plain, packed = (
        widen(pool.runner(Side("b", on_mlx(folder, **more))).weights(0, ["up"])["up"].values)
        for more in ({}, {"patch": f"{tmp_path / 'scale.py'}:patch"})
    )
    assert 0.05 < np.linalg.norm(packed - plain) / np.linalg.norm(plain) < 0.15


FORGETFUL = """
def apply(model):
    mixer = model.layers[0].linear_attn
    class Forgetful(type(mixer)):
        def __call__(self, x, mask=None, cache=None):
            output = super().__call__(x, mask, cache)
            cache[1] = cache[1] * 0.9
            return output
    mixer.__class__ = Forgetful
"""


def against_transformers(pool, folder, **settings):
    a = Side("a", {"engine": "torch", "model": str(folder), "dtype": "float32"})
    b = Side("b", on_mlx(respelt(folder, folder.with_name("respelt")), **settings))
    return compare_in(pool, Case(a, b, (Prompt(token_ids=tuple(range(5, 14))),), Options(steps=3)))


def test_a_hybrid_agrees_with_its_state_and_a_state_that_leaks_is_placed(pool, tmp_path):
    folder = make_architecture(tmp_path / "model", "qwen3_next")
    report = against_transformers(pool, folder)
    assert report.verdict == "agree", report.summary
    assert {"conv_state", "recurrent_state", "k_cache"} <= set(report.coverage.tensors)
    assert {"attn_norm", "linear_attn.conv1d.weight"} <= set(report.coverage.conventions)

    (tmp_path / "patch.py").write_text(FORGETFUL)
    first = against_transformers(pool, folder, patch=f"{tmp_path / 'patch.py'}:apply").first
    assert (first.module, first.side) == ("model.layers.0.linear_attn", "b")


def test_an_absorbed_projection_is_a_convention(pool, tmp_path):
    report = against_transformers(pool, make_architecture(tmp_path / "model", "deepseek_v3"))
    assert report.verdict == "agree", report.summary
    assert "self_attn.kv_b_proj.weight" in report.coverage.conventions
