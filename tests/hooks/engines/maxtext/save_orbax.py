"""Run in MaxText's environment: saves a bfloat16 Llama 3.1 checkpoint as a scanned Orbax one, by hand."""

import json
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import load_file

source, target = map(Path, sys.argv[1:])
config = json.loads((source / "config.json").read_text())
held = {key: values.astype(np.float32) for key, values in load_file(source / "model.safetensors").items()}
hidden = config["hidden_size"]
head = hidden // config["num_attention_heads"]


def stacked(module, change=np.transpose):
    layers = range(config["num_hidden_layers"])
    return np.stack([change(held[f"model.layers.{layer}.{module}.weight"]) for layer in layers], axis=1)


def by_head(weight):
    return weight.T.reshape(hidden, -1, head)


def interleaved(weight):
    return np.stack(np.split(by_head(weight), 2, axis=-1), axis=-1).reshape(hidden, -1, head)


attention = {
    "query": stacked("self_attn.q_proj", interleaved) / np.float32(head**0.5),
    "key": stacked("self_attn.k_proj", interleaved),
    "value": stacked("self_attn.v_proj", by_head),
    "out": stacked("self_attn.o_proj", lambda weight: weight.T.reshape(-1, head, hidden)),
}
mlp = {"wi_0": stacked("mlp.gate_proj"), "wi_1": stacked("mlp.up_proj"), "wo": stacked("mlp.down_proj")}
layers = {
    "self_attention": {name: {"kernel": kernel} for name, kernel in attention.items()},
    "mlp": {name: {"kernel": kernel} for name, kernel in mlp.items()},
    "pre_self_attention_layer_norm": {"scale": stacked("input_layernorm")},
    "post_self_attention_layer_norm": {"scale": stacked("post_attention_layernorm")},
}
decoder = {
    "layers": layers,
    "decoder_norm": {"scale": held["model.norm.weight"]},
    "logits_dense": {"kernel": held["lm_head.weight"].T.copy()},
}
tree = {"token_embedder": {"embedding": held["model.embed_tokens.weight"]}, "decoder": decoder}
ocp.PyTreeCheckpointer().save(target, {"params": {"params": tree}})
