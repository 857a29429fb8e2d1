"""Small images and sounds, and a tiny model that reads images."""

import json
import shutil

import numpy as np
import soundfile
from PIL import Image

from bisect_hooks.core.types import Media
from bisect_hooks.media.files import digest_of

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "<boi>", "<eoi>", "<soft>", "what", "is", "this", "user", "model"]
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }} {% for part in m.content %}"
    "{{ '<boi>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}model"
)


def picture(width=48, height=40, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


def save_picture(path, **options):
    picture(**options).save(path)
    return path


def chirp(rate, seconds=1.0):
    time = np.arange(int(rate * seconds)) / rate
    return 0.4 * np.sin(2 * np.pi * (200 + 900 * time) * time)


def save_sound(path, rate=16_000, channels=1, seconds=1.0):
    soundfile.write(path, np.stack([chirp(rate, seconds)] * channels, 1), rate)
    return path


def word_tokenizer(**options):
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special, **options)


def make_image_reader(folder):
    """A Gemma 3, which makes 4 tokens of an image of 32 by 32."""
    import torch
    import transformers

    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        word_tokenizer(extra_special_tokens=marks),
        chat_template=TEMPLATE,
        image_seq_length=4,
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**sizes, "vocab_size": 32, "num_key_value_heads": 1, "head_dim": 16},
        vision_config={**sizes, "image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        boi_token_index=4,
        eoi_token_index=5,
        image_token_index=6,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder)
    return folder


def with_processor(model, folder, whole=(), **image):
    """A copy of a model, with other settings for its processor."""
    shutil.copytree(model, folder)
    path = folder / "processor_config.json"
    config = json.loads(path.read_text()) | dict(whole)
    config["image_processor"] |= image
    path.write_text(json.dumps(config))
    return folder


def image_at(path, **options):
    """A new picture, as a prompt holds it."""
    return Media("image", str(path), digest_of(save_picture(path, **options).read_bytes()))
