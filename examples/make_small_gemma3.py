"""Writes a random Gemma 3 of half a million weights, with the real one's window of 1,024 and four KV heads.

    python examples/make_small_gemma3.py [FOLDER]      default: examples/small-gemma3

The real model is gated. This one says nothing of sense, but every engine computes it in the same way.
"""

import io
import json
import sys
from pathlib import Path

import numpy as np
import sentencepiece
from safetensors.numpy import save_file

HIDDEN, HEADS, KV_HEADS, HEAD, MLP, LAYERS, VOCAB = 96, 8, 4, 16, 128, 6, 128
CONFIG = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "query_pre_attn_scalar": HEAD,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 131072,
    "rope_theta": 1000000.0,
    "rope_local_base_freq": 10000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "torch_dtype": "float32",
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
TOKENIZER = {
    "tokenizer_class": "GemmaTokenizer",
    "add_bos_token": True,
    "bos_token": "<bos>",
    "eos_token": "<eos>",
}
LINEARS = {
    "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
NORMS = {
    **{
        f"{name}_layernorm": HIDDEN
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    },
    **{"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD},
}
TEXT = """The capital of France is Paris, and the capital of Italy is Rome.
The river runs through the city, under old bridges and past the market.
A quick brown fox jumps over the lazy dog by the window of the house.
What is the answer? It is in the long book that she was reading there."""


def weights() -> dict[str, np.ndarray]:
    random = np.random.RandomState(0)
    arrays = {"embed_tokens": random.randn(VOCAB, HIDDEN) / HIDDEN**0.5, "norm": 0.2 * random.randn(HIDDEN)}
    for layer in range(LAYERS):
        for name, shape in LINEARS.items():
            arrays[f"layers.{layer}.{name}"] = random.randn(*shape) / shape[1] ** 0.5
        for name, width in NORMS.items():
            arrays[f"layers.{layer}.{name}"] = 0.2 * random.randn(width)
    return {f"model.{name}.weight": array.astype(np.float32) for name, array in arrays.items()}


def tokenizer() -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB,
        add_dummy_prefix=False,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"},
    )
    return model.getvalue()


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(tokenizer())
    for name, table in (("config.json", CONFIG), ("tokenizer_config.json", TOKENIZER)):
        (folder / name).write_text(json.dumps(table, indent=2) + "\n")
    save_file(weights(), folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "small-gemma3")
