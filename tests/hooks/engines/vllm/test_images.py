"""Prompts with images. vLLM starts once, in the environment that has torchvision."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bisect_cli.case.types import Prompt
from tests.batched_engines import compare
from tests.environments import environment, interpreter
from tests.media import image_at, word_tokenizer

pytestmark = pytest.mark.environment


def make_llava(folder):
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(
        images,
        word_tokenizer(extra_special_tokens={"image_token": "<soft>"}),
        patch_size=8,
        image_token="<soft>",
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    ).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    text = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 256}
    vision = {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    config = transformers.LlavaConfig(
        text_config={**sizes, **text, "num_hidden_layers": 2, "vocab_size": 64},
        vision_config={**sizes, **vision, "num_hidden_layers": 4},
        image_token_index=6,
        image_seq_length=16,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM reads the names that published checkpoints have.
    tensors = load_file(folder / "model.safetensors")
    renamed = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): v
        for k, v in tensors.items()
    }
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return folder


class TestLlava:
    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, tmp_path_factory):
        return {
            "engine": "vllm",
            "model": str(make_llava(tmp_path_factory.mktemp("llava"))),
            "python": str(interpreter(environment("vllm-newest"))),
            **{"dtype": "bfloat16", "enforce_eager": True, "block_size": 32, "max_num_seqs": 4},
            "max_num_batched_tokens": 64,
            "worker_cls": "bad_tower_worker.BadTowerWorker",
            "env.PYTHONPATH": str(Path(__file__).parent),
        }

    @pytest.fixture
    def run(self, pool, settings, tmp_path):
        def run(images, text="what is this"):
            media = tuple(image_at(tmp_path / f"{n}.png", seed=n) for n in range(images))
            return compare(pool, settings, Prompt(text=text, media=media), trusted="torch")

        return run

    def test_a_healthy_tower_in_half_precision_agrees_and_is_named_in_the_headline(self, run):
        report = run(1)
        assert report.verdict == "agree", report.summary
        assert "B shows nothing inside model.vision_tower and model.multi_modal_projector" in report.summary
        assert "never ran" not in report.summary

    def test_two_images_agree_though_the_prompt_is_cut_into_chunks(self, run):
        report = run(2, "what <soft> " + "is " * 38 + "<soft> this")
        assert report.verdict == "agree", report.summary

    def test_a_wrong_tower_is_found_and_not_blamed_on_the_language_model(self, run):
        report = run(3)
        assert [(found.tensor, found.side) for found in report.findings] == [("image_embeddings", "b")]

    def test_without_an_image_the_headline_names_the_tower(self, run):
        assert re.match(r"AGREES, but .*vision_tower.* never ran", run(0).summary)
