"""Writes examples/litert/tiny: random models that read bytes, as checkpoints and as LiteRT's makers convert them.

    .envs/litert-converter/bin/python examples/litert/make_tiny.py

The Gemma is healthy in float16 until it reads "!" (token 0). Then layer 0 writes a value of about a thousand,
as real models do for their first token, and the square in layer 1's norm overflows.

The Gemma 3 has a separate embedder. It writes only ASCII, and its template takes a content in parts, as LiteRT-LM
gives it. The others' template does not, which is a real mistake.
"""

import shutil
import tempfile
from pathlib import Path

from convert import convert

FOLDER = Path(__file__).parent / "tiny"
SIZES = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"head_dim": 16, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m['role'] }}\n{{ m['content'] }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
TEMPLATE_FOR_PARTS = TEMPLATE.replace(
    "{{ m['content'] }}",
    "{% if m['content'] is string %}{{ m['content'] }}"
    "{% else %}{% for part in m['content'] %}{{ part['text'] }}{% endfor %}{% endif %}",
)
LOUD_TOKEN = 0
PRINTABLE = 94  # the first tokens are "!" to "~"


def tokenizer(template):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(
        models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<bos>", "<eos>", "<turn>"])
    inner.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 256)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def random_model(family, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | config))
    for weight in model.requires_grad_(False).parameters():
        noise = torch.randn_like(weight)
        weight.copy_(noise * weight.shape[1] ** -0.5 if weight.ndim == 2 else weight + 0.2 * noise)
    return model


def give_outlier(model):
    """Only the loud token uses channel 0, and only one neuron reads it."""
    embedding, first = model.model.embed_tokens.weight, model.model.layers[0]
    embedding[:, 0] = first.self_attn.o_proj.weight[0] = 0
    embedding[LOUD_TOKEN, 0] = 1
    for linear in (first.mlp.gate_proj, first.mlp.up_proj):
        linear.weight[0] = 0
        linear.weight[0, 0] = 4
    first.mlp.down_proj.weight[1, 0] = 6
    return model


def make(model, name, prefill_lengths, cache_length=48, template=TEMPLATE, **options):
    """`name` is the checkpoint's folder, and the files' name before their suffix."""
    import torch

    model.to(torch.bfloat16).save_pretrained(name)
    tokenizer(template).save_pretrained(name)
    convert(name, name, prefill_lengths, cache_length, **options)


def quantize(source, target, recipe):
    from ai_edge_quantizer import quantizer

    with tempfile.TemporaryDirectory() as folder:
        quantizer.Quantizer(str(source), recipe).quantize().export_model(f"{folder}/model.tflite")
        shutil.move(f"{folder}/model.tflite", target)


def make_gemma3():
    model = random_model(
        "gemma3_text",
        num_attention_heads=2,
        num_key_value_heads=1,
        query_pre_attn_scalar=16,
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"],
        tie_word_embeddings=False,
    )
    model.lm_head.weight[PRINTABLE:] *= 0.1
    make(model, FOLDER / "gemma3", (16,), 160, TEMPLATE_FOR_PARTS, embedder=True)


def main():
    from ai_edge_quantizer import recipe

    gemma = give_outlier(random_model("gemma", num_attention_heads=2, num_key_value_heads=1))
    make(gemma, FOLDER / "gemma", (4, 16), bundle=False)
    llama = random_model(
        "llama", num_attention_heads=4, num_key_value_heads=2, rope_theta=5e4, rms_norm_eps=1e-5
    )
    make(llama, FOLDER / "llama", (8,))
    quantize(FOLDER / "llama.tflite", FOLDER / "llama-int8.tflite", recipe.dynamic_wi8_afp32())
    quantize(FOLDER / "llama.tflite", FOLDER / "llama-int4.tflite", recipe.dynamic_wi4b32_afp32())
    (FOLDER / "llama.tflite").unlink()  # the bundle holds it
    make_gemma3()


if __name__ == "__main__":
    main()
