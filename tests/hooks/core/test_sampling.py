import numpy as np
import pytest
import torch
import transformers

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.model_files import read_model_files
from bisect_hooks.core.sampling import in_effect, process
from tests.chat_models import edit
from tests.checkpoints import make_checkpoint

PROMPT = [5, 6, 7, 5, 6]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7, "sequence_bias": [[[6, 7], 2.0], [[5], -1.0], [[9, 9], 3.0]]},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": [[6, 30], [40], [8, 50]], "suppress_tokens": [3], "begin_suppress_tokens": [4]},
    ],
    ids=str,
)
def test_the_processors_give_the_scores_of_transformers(tmp_path, settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(make_checkpoint(tmp_path), dtype=torch.float32)
    wanted = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    result = model.generate(torch.tensor([PROMPT]), max_new_tokens=3, **wanted, **settings)
    for step, (logits, scores) in enumerate(zip(result.logits, result.scores, strict=True)):
        tokens = result.sequences[0, : len(PROMPT) + step].tolist()
        own = process(logits[0].numpy(), tokens, step, in_effect(settings))
        np.testing.assert_allclose(own, scores[0].numpy(), rtol=1e-6)


def test_settings_at_their_defaults_are_not_in_effect():
    assert in_effect({"temperature": 1.0, "do_sample": False, "top_k": 50, "bad_words_ids": [], "x": 1}) == {}


def test_a_generation_config_that_cannot_be_used_is_refused(tmp_path):
    edit(make_checkpoint(tmp_path), "generation_config.json", repetition_penalty="high")
    with pytest.raises(Refusal, match="repetition_penalty"):
        read_model_files(tmp_path)
