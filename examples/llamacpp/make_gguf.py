"""Converts a checkpoint to GGUF with the `gguf` package, and quantises it with llama.cpp's llama-quantize.

    python examples/llamacpp/make_gguf.py MODEL model-Q4_K_M.gguf --type Q4_K_M
    python examples/llamacpp/make_gguf.py MODEL badly-converted.gguf --permute-q-with-kv-heads

It knows the families of the built-in decoder, and byte-level BPE vocabularies. For real work, use llama.cpp's
convert_hf_to_gguf.py: this script is short so that a mistake is easy to make on purpose.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from bisect_cli.workers.models import resolve
from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import NORMS
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.decoder.rope import frequencies

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
NAMES = {
    **{"embed": "token_embd", "embed.positions": "position_embd", "final_norm": "output_norm"},
    **{"logits": "output", "attn_norm": "attn_norm", "q": "attn_q", "k": "attn_k", "v": "attn_v"},
    **{"q_norm": "attn_q_norm", "k_norm": "attn_k_norm", "attn_out": "attn_output", "mlp_norm": "ffn_norm"},
    **{"post_attn_norm": "post_attention_norm", "post_mlp_norm": "post_ffw_norm", "router": "ffn_gate_inp"},
    **{"gate": "ffn_gate", "up": "ffn_up", "mlp_out": "ffn_down"},
}
FUSED = {
    "gpt2": {"attn_qkv": ("attn_q", "attn_k", "attn_v")},
    "phi3": {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_up": ("ffn_gate", "ffn_up")},
}
FLOATS = ("F32", "F16", "BF16")


@dataclass
class Conversion:
    """A GGUF before it is written. A tensor is float32, or a pair of quantised bytes and their type."""

    architecture: str
    metadata: dict
    tensors: dict


def permute(weight, heads):
    """llama.cpp's Llama rotates neighbouring channels, where transformers takes one from each half of a head."""
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def convert(folder, q_heads=None, pre="smollm"):
    checkpoint = Checkpoint(Path(folder))
    spec = checkpoint.spec
    architecture, tensors = ARCHITECTURES.get(spec.family, spec.family), {}
    for layer in (None, *range(len(spec.layers))):
        prefix = "" if layer is None else f"blk.{layer}."
        for key, weight in checkpoint.weights(layer).items():
            name, values = key.removesuffix(".bias"), widen(weight.values)
            if name == "logits" and spec.tied:
                continue
            if architecture == "llama" and name in ("q", "k"):
                values = permute(values, (q_heads or spec.heads) if name == "q" else spec.kv_heads)
            if name in NORMS:
                values = values + np.float32(spec.norm_offset)
            suffix = "_exps" * (values.ndim == 3) + (".weight" if name == key else ".bias")
            tensors[prefix + NAMES[name] + suffix] = values
        for whole, parts in FUSED.get(architecture, {}).items():
            for end in ("weight", "bias"):
                if f"{prefix}{parts[0]}.{end}" in tensors:
                    fused = np.concatenate([tensors.pop(f"{prefix}{part}.{end}") for part in parts])
                    tensors[f"{prefix}{whole}.{end}"] = fused
    rope = spec.layers[-1].rope
    if rope and rope.kind == "llama3":
        divisors = frequencies(replace(rope, kind="default"), 0) / frequencies(rope, 0)
        tensors["rope_freqs.weight"] = divisors.astype(np.float32)
    metadata = {f"{architecture}.{key}": value for key, value in _sizes(checkpoint).items() if value}
    return Conversion(architecture, metadata | _vocabulary(Path(folder), checkpoint, pre), tensors)


def _sizes(checkpoint):
    spec = checkpoint.spec
    sizes = {
        **{"vocab_size": spec.vocab, "context_length": spec.context, "block_count": len(spec.layers)},
        **{"embedding_length": spec.hidden, "feed_forward_length": spec.mlp_width},
        **{"attention.head_count": spec.heads, "attention.head_count_kv": spec.kv_heads},
        **{"attention.key_length": spec.head_dim, "attention.value_length": spec.head_dim},
        f"attention.layer_norm{'_rms' * (spec.norm == 'rms')}_epsilon": spec.norm_eps,
        "attention.sliding_window": spec.layers[0].window,
        **{"attn_logit_softcapping": spec.attn_softcap, "final_logit_softcapping": spec.logit_softcap},
        **{"expert_count": spec.layers[0].experts, "expert_used_count": spec.top_k},
        "expert_feed_forward_length": checkpoint.config.get("moe_intermediate_size"),
    }
    if rope := next((layer.rope for layer in spec.layers if not layer.window), spec.layers[0].rope):
        sizes |= {"rope.freq_base": rope.base, "rope.dimension_count": rope.dims}
        if rope.kind in ("linear", "yarn"):
            sizes |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": rope.factor}
            sizes["rope.scaling.original_context_length"] = rope.original_context
        elif rope.kind not in ("default", "llama3"):
            sys.exit(f"This script cannot convert {rope.kind} RoPE. Use convert_hf_to_gguf.py.")
    return sizes


def _vocabulary(folder, checkpoint, pre):
    tokenizer, config = (_json(folder / name) for name in ("tokenizer.json", "tokenizer_config.json"))
    if "ByteLevel" not in json.dumps(tokenizer.get("pre_tokenizer")):
        return {"tokenizer.ggml.model": "no_vocab"}
    size = checkpoint.spec.vocab
    tokens, types = [f"[PAD{id}]" for id in range(size)], [gguf.TokenType.UNUSED] * size
    for text, id in tokenizer["model"]["vocab"].items():
        tokens[id], types[id] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": list(map(int, types))}
    keys |= {"merges": merges or ["[NONE] [NONE]"]}  # llama.cpp wants at least one
    keys["add_bos_token"] = bool(config.get("add_bos_token"))
    for key in ("bos_token_id", "eos_token_id"):
        if isinstance(checkpoint.config.get(key), int):
            keys[key] = checkpoint.config[key]
    template = {"tokenizer.chat_template": config["chat_template"]} if "chat_template" in config else {}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _json(path):
    return json.loads(path.read_bytes()) if path.is_file() else {}


def write(conversion, path, type="F16"):
    """`type` is one that the gguf package can make: a float, Q8_0, Q5_0, Q4_0, ..."""
    writer = gguf.GGUFWriter(path, conversion.architecture)
    for key, value in conversion.metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if kind.name == "INT32" else kind)
    for name, values in conversion.tensors.items():
        data, kind = values if isinstance(values, tuple) else (None, type)
        if data is None:
            kind = "F32" if values.ndim == 1 or "gate_inp" in name or "position" in name else type
            data = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[kind])
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(conversion, path, type, program="llama-quantize"):
    with tempfile.TemporaryDirectory() as folder:
        source = write(conversion, Path(folder, "model-F16.gguf"))
        done = subprocess.run([program, source, path, type], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"llama-quantize failed:\n{done.stderr[-600:]}")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a hub id or a checkpoint folder")
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", default="F16", type=str.upper, help="F32, F16, BF16, Q8_0, Q4_K_M, ...")
    parser.add_argument("--pre", default="smollm", help="llama.cpp's name for the model's pre-tokeniser")
    parser.add_argument(
        "--permute-q-with-kv-heads", action="store_true", help="a converter's classic mistake"
    )
    arguments = parser.parse_args()
    if arguments.output.exists():
        sys.exit(f"{arguments.output} exists. Remove it, or choose another name.")
    if arguments.type not in FLOATS and not shutil.which("llama-quantize"):
        sys.exit("llama-quantize is not on the PATH. Run `conda install -c conda-forge llama.cpp`.")
    folder = resolve(arguments.model)
    q_heads = Checkpoint(folder).spec.kv_heads if arguments.permute_q_with_kv_heads else None
    conversion = convert(folder, q_heads, arguments.pre)
    (write if arguments.type in FLOATS else quantize)(conversion, arguments.output, arguments.type)


if __name__ == "__main__":
    main()
