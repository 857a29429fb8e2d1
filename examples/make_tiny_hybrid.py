"""Writes examples/tiny-hybrid: a random Qwen3.5 with one recurrent layer and one of attention. Needs torch."""

import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).parent

config = AutoConfig.for_model(
    "qwen3_5_text",
    vocab_size=256,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    initializer_range=0.2,
)
torch.manual_seed(0)
AutoModelForCausalLM.from_config(config).save_pretrained(HERE / "tiny-hybrid")
shutil.copy(HERE / "tiny-model" / "tokenizer.json", HERE / "tiny-hybrid")
