import pytest

from bisect_hooks.core.errors import Refusal
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.decoder.config import override, read_spec
from tests.checkpoints import make_checkpoint

LLAMA = {
    "model_type": "llama",
    "vocab_size": 9,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "model_type mamba"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"clip_qkv": 8.0}, "clip_qkv"),
        ({"hidden_act": "relu2"}, "activation relu2"),
        ({"layer_types": ["full_attention", "linear_attention"] * 2}, "layer type linear_attention"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "RoPE type spiral"),
        ({"rope_scaling": {"mrope_section": [1, 1]}}, "RoPE parameter mrope_section"),
    ],
)
def test_a_feature_that_the_decoder_lacks_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(Refusal, match=f"does not implement {named}.*engine=torch"):
        Checkpoint(make_checkpoint(tmp_path, **change))


def test_a_feature_that_is_switched_off_is_no_obstacle():
    assert read_spec(LLAMA | {"clip_qkv": None, "alibi": False, "pruned_heads": {}}) == read_spec(LLAMA)


def test_old_and_new_spellings_of_rope_give_one_spec():
    old = read_spec(LLAMA | {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2}})
    new = read_spec(LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500}})
    assert old == new and (old.layers[0].rope.base, old.layers[0].rope.factor) == (500, 2)


def test_an_override_in_the_old_spelling_reaches_the_new():
    config = LLAMA | {"rope_parameters": {"rope_theta": 500.0}}
    assert read_spec(override(config, {"rope_theta": 7e4})).layers[0].rope.base == 7e4
    assert config["rope_parameters"] == {"rope_theta": 500.0}


def test_an_override_of_no_key_suggests_the_nearest():
    with pytest.raises(Refusal, match="config.rope_theta"):
        override(LLAMA, {"rope_tetha": 1e5})


def test_a_multimodal_config_is_read_by_its_text_part():
    assert read_spec({"model_type": "llava", "text_config": LLAMA}) == read_spec(LLAMA)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": "8"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"num_hidden_layers": 10**9}, "over the limit"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
    ],
)
def test_a_senseless_value_is_named(change, message):
    with pytest.raises(Refusal, match=message):
        read_spec(LLAMA | change)
