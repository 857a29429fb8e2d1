"""Reads the .bin that mediapipe 0.10's converter writes: a TFLite flatbuffer with named weights and no operators.

The layouts were read off files from 0.10.14, against the checkpoint that they were made from. Other models and
types are refused.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from google.protobuf.message import DecodeError

from bisect_hooks.core.errors import Refusal
from bisect_hooks.decoder.config import read_spec
from bisect_hooks.engines.litert.bundles import fields, mapped, mediapipe_tokenizer
from bisect_hooks.engines.litert.flatbuffer import DAMAGE, damaged, is_weight_store, parse

_BITS = {schema.TensorType.INT8: 8, schema.TensorType.INT4: 4}
_TILE = 4  # a GPU file holds [in / 4, out / 4, 4 in, 4 out]
_SIZES = {  # by their field in TransformerParameters
    3: "hidden_size",
    4: "intermediate_size",
    5: "head_dim",
    6: "num_attention_heads",
    7: "num_hidden_layers",
    9: "num_key_value_heads",
}
# MediaPipe's C++ has these, not the file.
_GEMMA = {"model_type": "gemma", "hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_OUTSIDE = {"embed": "softmax.logits_ffn.w", "final_norm": "final_ln.scale"}
_IN_LAYER = {
    "attn_norm": "pre_layer_norm.scale",
    **{name: f"self_attention.{name}.w" for name in "qkv"},
    "attn_out": "self_attention.post.w",
    "mlp_norm": "ff_layer.pre_layer_norm.scale",
    "gate": "ff_layer.ffn_layer1_gate.w",
    "up": "ff_layer.ffn_layer1.w",
    "mlp_out": "ff_layer.ffn_layer2.w",
}


@dataclass(frozen=True)
class Matrix:
    codes: np.ndarray  # [out, in], signed
    scales: np.ndarray  # [out]
    bits: int


class Store:
    def __init__(self, path: Path) -> None:
        data, self._name = mapped(path), path.name
        if data[4:8] != b"TFL3":
            raise Refusal(
                f"{path.name} is not a MediaPipe model. For a transformers checkpoint, give its folder, with "
                "the weights as safetensors."
            )
        try:
            model = parse(data)
            if not is_weight_store(model):
                raise Refusal(
                    f"{path.name} is a LiteRT graph, not MediaPipe's older format. Set engine=litert."
                )
            if model.subgraphs[0].name != b"GEMMA_2B":
                raise Refusal(
                    f"{path.name} is MediaPipe's older format, of which only Gemma 2B can be read. Convert the "
                    "checkpoint with litert-torch, and compare that .tflite."
                )
            self._tensors = {
                t.name.decode(): (t.type, model.buffers[t.buffer].data) for t in model.subgraphs[0].tensors
            }
            entries = {entry.name: entry.buffer for entry in model.metadata}
            backend, vocabulary, parameters = (
                bytes(model.buffers[entries[key]].data)
                for key in (b"backend", b"spm_vocab_model", b"odml.infra.proto.LlmParameters")
            )
            own = fields(parameters)
            sizes = {key: fields(own[1][0])[number][0] for number, key in _SIZES.items()}
            self.spec = read_spec(_GEMMA | sizes | {"vocab_size": own[2][0]})
            self.tokenizer, self.stop_ids = mediapipe_tokenizer(vocabulary, parameters)
        except (*DAMAGE, DecodeError):
            raise damaged(path.name) from None
        self.for_gpu = backend == b"gpu"

    def names(self, layer: int | None) -> dict[str, str]:
        """The file's own, by ours."""
        prefix = "params.lm." if layer is None else f"params.lm.transformer.x_layers_{layer}."
        return {name: prefix + own for name, own in (_OUTSIDE if layer is None else _IN_LAYER).items()}

    def norm(self, own: str) -> np.ndarray:
        return self._floats(own, self.spec.hidden)

    def matrix(self, name: str, own: str) -> Matrix:
        spec = self.spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        rows = {
            "embed": spec.vocab,
            "q": queries,
            "k": keys,
            "v": keys,
            "gate": spec.mlp_width,
            "up": spec.mlp_width,
        }
        out = rows.get(name, spec.hidden)
        width = {"attn_out": queries, "mlp_out": spec.mlp_width}.get(name, spec.hidden)
        kind, data = self._tensors.get(own, (None, None))
        bits = _BITS.get(kind, 0)
        if data is None or len(data) * 8 != out * width * bits:
            raise self._unreadable(own)
        if bits == 4:
            codes = np.stack([data & 15, data >> 4], axis=-1).view(np.int8)
            codes -= 8
        else:
            codes = (data ^ 0x80 if self.for_gpu else data).view(np.int8)
        if self.for_gpu:
            codes = codes.reshape(width // _TILE, out // _TILE, _TILE, _TILE).transpose(1, 3, 0, 2)
        return Matrix(codes.reshape(out, width), self._floats(f"{own}_quantized_scale", out), bits)

    def _floats(self, own: str, count: int) -> np.ndarray:
        kind, data = self._tensors.get(own, (None, None))
        if data is None or kind != schema.TensorType.FLOAT32 or len(data) != 4 * count:
            raise self._unreadable(own)
        return data.view(np.float32)

    def _unreadable(self, own: str) -> Refusal:
        return Refusal(
            f"{self._name} lacks {own} in the size and type that we know. Convert it again, to 4 or 8 bits."
        )
