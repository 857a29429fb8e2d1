"""What needs no MaxText: its keys for a checkpoint, and when its sides take turns."""

from types import SimpleNamespace

import numpy as np
import pytest

from bisect_hooks.core.errors import Refusal
from bisect_hooks.decoder.config import override, read_spec
from bisect_hooks.engines.maxtext.architecture import keys_for, spec_of
from bisect_hooks.engines.maxtext.arithmetic import matmul_format, tensor_formats
from bisect_hooks.engines.maxtext.settings import INFO

LINEAR = {"rope_type": "linear", "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 8192}
LLAMA = {"model_type": "llama", "vocab_size": 99, "hidden_size": 64, "intermediate_size": 96}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4}


def multimodal_gemma(**sizes):
    text = {"model_type": "gemma3_text", "rope_scaling": LINEAR, "sliding_window": 1024, **sizes}
    return read_spec({"model_type": "gemma3", "text_config": text, "vision_config": {}})


def test_the_multimodal_gemma_3_4b_gets_the_keys_of_maxtexts_own_model_file():
    keys = keys_for(multimodal_gemma(hidden_size=2560, intermediate_size=10240, num_hidden_layers=34))
    expected = {"model_name": "gemma3-4b", "base_num_decoder_layers": 34, "base_emb_dim": 2560}
    expected |= {"base_num_query_heads": 8, "base_num_kv_heads": 4, "base_mlp_dim": 10240, "head_dim": 256}
    expected |= {"sliding_window_size": 1024, "local_rope_max_timescale": 10_000}
    expected |= {"rope_max_timescale": 1_000_000, "rope_linear_scaling_factor": 8.0}
    assert {key: keys[key] for key in expected} == expected


def test_the_query_scale_of_gemma_3_27b_chooses_its_model_name():
    sizes = {"hidden_size": 5376, "num_attention_heads": 32, "head_dim": 128, "query_pre_attn_scalar": 168}
    assert keys_for(multimodal_gemma(**sizes))["model_name"] == "gemma3-27b"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mistral", "num_key_value_heads": 2}, "this one is mistral"),
        ({"rope_scaling": LLAMA3 | {"factor": 8.0, "high_freq_factor": 2}}, "RoPE scaling"),
        ({"hidden_act": "gelu"}, "activation"),
        ({"model_type": "gemma3_text", "query_pre_attn_scalar": 24}, "attn_scale"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 2}, "sliding windows"),
    ],
)
def test_a_model_that_maxtext_would_silently_compute_in_another_way_is_refused(config, named):
    with pytest.raises(Refusal, match=named):
        keys_for(read_spec(LLAMA | config))


@pytest.mark.parametrize("table", ["rope_scaling", "rope_parameters"])
def test_a_rope_factor_that_maxtext_lacks_is_refused_with_a_setting_that_works(table):
    config = LLAMA | {table: LLAMA3 | {"factor": 32.0}}
    with pytest.raises(Refusal, match=f"factor of 32.*config.{table}.factor=8"):
        keys_for(read_spec(config))
    assert keys_for(read_spec(override(config, {f"{table}.factor": 8})))["rope_type"] == "llama3.1"


@pytest.mark.parametrize(
    ("key", "value"), [("attention_sink", True), ("moba", True), ("trainable_position_size", 64)]
)
def test_a_key_that_adds_to_the_computation_leaves_the_model_without_a_referee(key, value):
    keys = {name.removeprefix("base_"): own for name, own in keys_for(read_spec(LLAMA)).items()}
    assert spec_of(keys | {"trainable_position_size": -1}).unsupported == ()
    assert spec_of(keys | {key: value}).unsupported == (key,)


@pytest.mark.parametrize(
    ("precision", "formats"),
    [
        ("default", ["float32", "tf32", "bfloat16"]),
        ("bfloat16", ["float32", "tf32", "bfloat16"]),
        ("high", ["float32", "tf32", "tf32"]),
        ("highest", ["float32"] * 3),
        ("float32", ["float32"] * 3),
    ],
)
def test_each_word_for_a_matmul_precision_gives_its_format(precision, formats):
    assert [matmul_format(platform, precision) for platform in ("cpu", "gpu", "tpu")] == formats


@pytest.mark.parametrize(
    ("keys", "narrow"),
    [({}, set()), ({"attention": "autoselected"}, {"attn"}), ({"use_iota_embed": True}, {"embed"})],
)
def test_some_products_ignore_the_matmul_precision(keys, narrow):
    plain = {"attention": "dot_product", "use_iota_embed": False, "use_ragged_attention": False}
    config = SimpleNamespace(**plain | keys, dtype=np.dtype("float32"), quantize_kvcache=False)
    layout = SimpleNamespace(config=config, spec=SimpleNamespace(tied=False))
    assert tensor_formats(layout, "tpu") == dict.fromkeys(narrow, "bfloat16")
    assert tensor_formats(layout, "cpu") == dict.fromkeys(narrow, "float32")


def test_sides_take_turns_on_an_accelerator_only():
    assert INFO.exclusive({"hardware": "tpu"}) and INFO.exclusive({"env.JAX_PLATFORMS": "cuda"})
    assert not INFO.exclusive({"hardware": "cpu"})


def test_cloud_clients_are_off_unless_a_setting_names_a_bucket():
    assert INFO.environment({"load_parameters_path": "/data/0/items"}) == {"DECOUPLE_GCLOUD": "TRUE"}
    assert INFO.environment({"load_parameters_path": "gs://bucket/0/items"}) == {}
