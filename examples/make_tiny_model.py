"""Writes examples/tiny-model: a random Llama of 54,000 weights that reads bytes, for trying the tool offline.

Like real models, it has one outlier channel: layer 1 writes values in the thousands there.
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, HEAD, MLP, LAYERS, VOCAB = 32, 16, 64, 4, 256
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HIDDEN // HEAD,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": None,
    "eos_token_id": None,
}
LINEARS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HEAD, HIDDEN),
    "self_attn.v_proj": (HEAD, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}


def weights(printable: list[int]) -> dict[str, np.ndarray]:
    random = np.random.RandomState(0)
    arrays = {"model.embed_tokens": random.randn(VOCAB, HIDDEN), "model.norm": np.ones(HIDDEN)}
    arrays["lm_head"] = np.zeros((VOCAB, HIDDEN))  # it only ever says letters, so that its output can be read
    arrays["lm_head"][printable] = random.randn(len(printable), HIDDEN)
    for layer in range(LAYERS):
        for name, shape in LINEARS.items():
            arrays[f"model.layers.{layer}.{name}"] = random.randn(*shape) / shape[1] ** 0.5
        for name in ("input_layernorm", "post_attention_layernorm"):
            arrays[f"model.layers.{layer}.{name}"] = 1 + 0.1 * random.randn(HIDDEN)
    arrays["model.layers.1.mlp.down_proj"][0] *= 3000
    return {f"{name}.weight": array.astype(np.float16) for name, array in arrays.items()}


def main(folder: Path) -> None:
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
    letters = [index for piece, index in vocabulary.items() if "a" <= piece <= "z"]
    save_file(weights(letters), folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "tiny-model")
