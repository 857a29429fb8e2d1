"""Saves a checkpoint in bitsandbytes' NF4, and a copy in which one scale of one weight is doubled.

python examples/quantize_nf4.py MODEL FOLDER
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

source, folder = sys.argv[1:]
config = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
)
model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
tokenizer = AutoTokenizer.from_pretrained(source)

model.save_pretrained(folder)
tokenizer.save_pretrained(folder)

scales = model.model.layers[3].mlp.up_proj.weight.quant_state.absmax
scales[100 % len(scales)] *= 2
model.save_pretrained(f"{folder}-bad")
tokenizer.save_pretrained(f"{folder}-bad")
