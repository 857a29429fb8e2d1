"""A tiny Gemma 3 that reads images: its checkpoint, its GGUF and its projector file."""

import json
import re

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

from examples.llamacpp.make_gguf import Conversion, write
from tests import ggufs

SIDE, PATCH, TOKENS = 96, 8, 9
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
_NAMES = {
    r".*patch_embedding": "v.patch_embd",
    r".*position_embedding": "v.position_embd",
    r".*post_layernorm": "v.post_ln",
    r".*layers\.(\d+)\.layer_norm": r"v.blk.\1.ln",
    r".*layers\.(\d+)\.self_attn\.(\w+)_proj": r"v.blk.\1.attn_\2",
    r".*layers\.(\d+)\.mlp\.fc1": r"v.blk.\1.ffn_up",
    r".*layers\.(\d+)\.mlp\.fc2": r"v.blk.\1.ffn_down",
    r".*mm_soft_emb_norm": "mm.soft_emb_norm",
    r".*mm_input_projection_": "mm.input_projection.",
}


def make_reader(folder):
    """Returns the checkpoint and the language model's GGUF."""
    text = ggufs.with_tokenizer(folder / "text", family="gemma3", sliding_window=64)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(text, extra_special_tokens=_MARKS)
    images = transformers.Gemma3ImageProcessorPil(size={"height": SIDE, "width": SIDE})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=TOKENS).save_pretrained(folder / "whole")
    language = transformers.Gemma3ForCausalLM.from_pretrained(text, dtype=torch.float32)
    config = transformers.Gemma3Config(
        text_config=language.config.to_dict(),
        vision_config={**VISION, "image_size": SIDE, "patch_size": PATCH, "vision_use_head": False},
        mm_tokens_per_image=TOKENS,
        **{f"{key}_index": tokenizer.convert_tokens_to_ids(mark) for key, mark in _MARKS.items()},
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(language.model.state_dict())
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder / "whole")
    return folder / "whole", ggufs.make_gguf(text, folder / "model.gguf")


def make_projector(checkpoint, path, type="F16", change=None):
    hidden = json.loads((checkpoint / "config.json").read_bytes())["text_config"]["hidden_size"]
    vision = {
        **{"image_size": SIDE, "patch_size": PATCH, "projection_dim": hidden},
        **{"embedding_length": VISION["hidden_size"], "feed_forward_length": VISION["intermediate_size"]},
        **{"block_count": VISION["num_hidden_layers"], "attention.head_count": VISION["num_attention_heads"]},
        **{"attention.layer_norm_epsilon": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }
    metadata = {"clip.has_vision_encoder": True, "clip.projector_type": "gemma3", "clip.use_gelu": True}
    conversion = Conversion("clip", metadata | {f"clip.vision.{key}": v for key, v in vision.items()}, {})
    for name, values in load_file(checkpoint / "model.safetensors").items():
        for pattern, new in _NAMES.items() if "language_model" not in name else ():
            if re.match(pattern, name):
                values = values + np.float32("soft_emb_norm" in name)
                is_plain = "patch_embedding" in name or "input_projection" in name
                conversion.tensors[re.sub(pattern, new, name)] = (values, "F32") if is_plain else values
    if change:
        change(conversion)
    return write(conversion, path, type)
