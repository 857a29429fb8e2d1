"""Each cut, against what transformers itself makes of the result."""

import numpy as np
import pytest
import torch
import transformers

from benchmarks.accuracy.architectures import make_architecture
from bisect_cli.shrinking import experts, layers, vocabulary, width
from bisect_cli.shrinking.checkpoint import Checkpoint, Tensor, read_checkpoint
from bisect_cli.shrinking.random_weights import randomised
from tests.checkpoints import make_checkpoint


def loaded(checkpoint, folder):
    checkpoint.write(folder)
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(problems.values())
    return model


def stack_of(depth, **config):
    tensors = {f"model.layers.{n}.w": Tensor(np.full(2, n, np.float32)) for n in range(depth)}
    return Checkpoint(config, tensors)


def test_lists_indices_counts_and_patterns_follow_the_layers_that_are_kept():
    whole = stack_of(
        4,
        num_hidden_layers=4,
        layer_types=["a", "b", "c", "d"],
        attn_layer_indices=[0, 3],
        first_k_dense_replace=1,
        num_kv_shared_layers=2,
        hybrid_override_pattern="M*M-",
        eos_token_id=[1, 2, 3, 4],
        rope_scaling={"short_factor": [1.0, 2.0, 3.0, 4.0]},
        quantization_config={"ignore": ["lm_head", "model.layers.0.w", "model.layers.3.w"]},
    )
    cut = layers.with_layers(whole, 4, [1, 3])
    assert cut.config == {
        "num_hidden_layers": 2,
        "layer_types": ["b", "d"],
        "attn_layer_indices": [1],
        "first_k_dense_replace": 0,
        "num_kv_shared_layers": 1,
        "hybrid_override_pattern": "*-",
        "eos_token_id": [1, 2, 3, 4],
        "rope_scaling": {"short_factor": [1.0, 2.0, 3.0, 4.0]},
        "quantization_config": {"ignore": ["lm_head", "model.layers.1.w"]},
    }
    assert {name: each.values()[0] for name, each in cut.tensors.items()} == {
        "model.layers.0.w": 1,
        "model.layers.1.w": 3,
    }


def test_a_layer_past_the_depth_that_predicts_further_tokens_is_dropped():
    cut = layers.with_layers(stack_of(5, num_hidden_layers=4), 4, [3])
    assert [each.values()[0] for each in cut.tensors.values()] == [3]


def test_a_smaller_vocabulary_gives_the_same_logits_for_the_tokens_that_stay(tmp_path):
    whole = read_checkpoint(make_checkpoint(tmp_path / "whole", eos_token_id=120))
    ids = [100, 7, 90]
    kept = vocabulary.tokens_to_keep(whole, ids, 32)
    small = loaded(vocabulary.with_tokens(whole, kept), tmp_path / "small")
    expected = loaded(whole, tmp_path / "copy")(torch.tensor([ids])).logits[..., kept]
    assert (len(kept), small.config.eos_token_id) == (32, kept.index(120))
    torch.testing.assert_close(small(torch.tensor([[kept.index(id) for id in ids]])).logits, expected)


@pytest.mark.parametrize("model_type", ["gpt_neox", "deepseek_v3", "granitemoehybrid"])
def test_transformers_loads_and_runs_a_model_after_every_cut(tmp_path, model_type):
    whole = read_checkpoint(make_architecture(tmp_path / "whole", model_type))
    small = layers.with_layers(whole, 4, [0, 1])
    small = experts.with_experts(small, 4) if experts.count(small) else small
    small = vocabulary.with_tokens(small, vocabulary.tokens_to_keep(small, [], 32))
    small = width.narrowed(small, width.Divisors(channels=2), seed=0)
    model = loaded(small, tmp_path / "small")
    assert (model.config.hidden_size, model.config.num_hidden_layers) == (32, 2)
    assert model(torch.tensor([[3, 4, 5]])).logits.isfinite().all()
    assert small.size < whole.size / 6


def test_random_weights_say_nothing_of_the_real_ones_but_their_size():
    one, other = (np.random.default_rng(seed).normal(1, 0.25, (64, 64)) for seed in (1, 2))
    made = [
        randomised(Checkpoint({}, {"w": Tensor(real)}), seed=0).tensors["w"].values() for real in (one, other)
    ]
    np.testing.assert_array_equal(*made)
    assert (made[0].mean(), made[0].std()) == pytest.approx((1, 0.25), rel=0.1)
