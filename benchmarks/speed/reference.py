"""A checkpoint of an architecture that only the reference can referee."""

from __future__ import annotations


def write_model(folder: str, sizes: dict[str, int]) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 8192} | sizes
    config = AutoConfig.for_model("olmo2", eos_token_id=2, num_attention_heads=8, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
