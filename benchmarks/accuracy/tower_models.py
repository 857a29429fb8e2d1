"""Tiny random checkpoints of encoders, encoder-decoders and models that read images, with a prompt for each."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy.architectures import make_architecture
from benchmarks.accuracy.context import Context
from bisect_cli.case.types import Prompt
from bisect_hooks.core.types import Media

# By the class of transformers that builds them.
TYPES = {
    "AutoModelForSequenceClassification": "bert roberta distilbert albert electra deberta-v2 modernbert mpnet",
    "AutoModel": "xlm-roberta nomic_bert dinov2",
    "AutoModelForMaskedLM": "camembert roformer",
    "AutoModelForTokenClassification": "qwen3",
    "AutoModelForImageClassification": "vit deit beit siglip ijepa",
    "AutoModelForSeq2SeqLM": "t5 mt5 umt5 bart mbart marian pegasus m2m_100 t5gemma blenderbot",
    "AutoModelForSpeechSeq2Seq": "whisper moonshine",
    "AutoModelForImageTextToText": "llava gemma3 paligemma",
}
CLASS_OF = {kind: name for name, kinds in TYPES.items() for kind in kinds.split()}
SIDE, PATCH = 32, 8  # of an image
PATCHES = (SIDE // PATCH) ** 2
_IMAGE_TOKEN = 6  # "<soft>" in the tokenizer of the tests


def tower_model(context: Context, model_type: str, mlp_width: int | None = None) -> str:
    """Raises CannotBuild."""
    folder = context.folder / f"{model_type}-with-towers-{mlp_width}-{context.seed}"
    if not folder.exists():
        sizes = {
            "image_size": SIDE,
            "patch_size": PATCH,
            "mm_tokens_per_image": PATCHES,
            "projection_dim": 64,
        }
        sizes |= {"d_kv": 16, "image_token_index": _IMAGE_TOKEN, "dense_act_fn": "gelu"}
        sizes |= {"inner_group_num": 1, "encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4}
        if mlp_width:
            sizes |= dict.fromkeys(("intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim"), mlp_width)
        make_architecture(folder, model_type, context.seed, auto_class=CLASS_OF[model_type], anywhere=sizes)
        if processor := _processor(folder, model_type):
            processor.save_pretrained(folder)
    return str(folder)


def prompt_for(context: Context, model_type: str) -> Prompt:
    kind = _reads(model_type)
    if kind is None:
        return context.tokens(12)
    text = "what is this" if CLASS_OF[model_type] == "AutoModelForImageTextToText" else ""
    return Prompt(text=text, media=(sample(context, kind),))


def sample(context: Context, kind: str) -> Media:
    """Blocks of colour, or a rising tone."""
    import soundfile
    from PIL import Image

    path = context.folder / ("sample.png" if kind == "image" else "sample.wav")
    if kind == "image":
        blocks = np.random.default_rng(context.seed).integers(0, 256, (10, 12, 3), np.uint8)
        Image.fromarray(blocks).resize((192, 160), Image.Resampling.BICUBIC).save(path)
    else:
        time = np.arange(16_000) / 16_000
        soundfile.write(path, 0.4 * np.sin(2 * np.pi * (200 + 900 * time) * time), 16_000)
    return Media(kind, str(path), hashlib.sha256(path.read_bytes()).hexdigest())


def _reads(model_type: str) -> str | None:
    name = CLASS_OF[model_type]
    return "audio" if "Speech" in name else "image" if "Image" in name or model_type == "dinov2" else None


def _processor(folder: Path, model_type: str) -> Any:
    import transformers

    from tests.media import word_tokenizer

    size = {"height": SIDE, "width": SIDE}
    images = transformers.SiglipImageProcessorPil(size=size)
    if model_type == "whisper":
        return transformers.WhisperFeatureExtractor()
    if _reads(model_type) == "audio":
        sounds = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
        return transformers.Wav2Vec2Processor(sounds, word_tokenizer())
    if CLASS_OF[model_type] != "AutoModelForImageTextToText":
        return images if _reads(model_type) else None
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = word_tokenizer(extra_special_tokens=marks)
    if model_type == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size=size)
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=PATCHES)
    if model_type == "paligemma":
        images.image_seq_length = PATCHES
        return transformers.PaliGemmaProcessor(images, tokenizer)
    return transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=PATCH,
        image_token="<soft>",
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    )
