"""A Llama in ONNX Runtime's fused operators, laid out as onnxruntime-genai's builder does it."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bisect_hooks.core.formats import widen
from bisect_hooks.decoder.checkpoint import Checkpoint

MICROSOFT = "com.microsoft"
BLOCK = 32


class _Builder:
    def __init__(self, int4):
        self.nodes, self.weights, self._int4 = [], [], int4

    def constant(self, values):
        self.weights.append(numpy_helper.from_array(np.ascontiguousarray(values), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, kind, name, inputs, outputs=None, domain="", **attributes):
        outputs = outputs or [f"{name}/output"]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def linear(self, name, x, matrix, outputs=None):
        if not self._int4:
            return self.node("MatMul", name, [x, self.constant(matrix.T)], outputs)
        blocks = matrix.reshape(len(matrix), -1, BLOCK)
        scales = np.abs(blocks).max(-1) / 7
        codes = (np.rint(blocks / scales[..., None]) + 8).astype(np.uint8)
        inputs = [x, self.constant(codes[..., ::2] | codes[..., 1::2] << 4), self.constant(scales)]
        sizes = {"N": len(matrix), "K": matrix.shape[1], "bits": 4, "block_size": BLOCK}
        return self.node("MatMulNBits", name, inputs, outputs, MICROSOFT, accuracy_level=4, **sizes)

    def skip_norm(self, name, residual, x, weight, eps, with_sum=True):
        outputs = [f"{name}/output", *(["", "", f"{name}/sum"] if with_sum else [])]
        inputs = [residual, x, self.constant(weight)]
        self.node("SkipSimplifiedLayerNormalization", name, inputs, outputs, MICROSOFT, epsilon=eps)
        return outputs[0], outputs[-1]


def fused_llama(folder, path, int4=False, **attention):
    """`attention` are attributes for the last layer's GroupQueryAttention."""
    checkpoint, graph = Checkpoint(folder), _Builder(int4)
    spec, count = checkpoint.spec, len(checkpoint.spec.layers)
    outside, *layers = (
        {name: widen(weight.values) for name, weight in checkpoint.weights(layer).items()}
        for layer in (None, *range(count))
    )
    frequencies = spec.layers[0].rope.base ** (-np.arange(0, spec.head_dim, 2) / spec.head_dim)
    tables = [
        graph.constant(turn(np.outer(np.arange(256), frequencies)).astype("f")) for turn in (np.cos, np.sin)
    ]
    one = graph.constant(np.array([1]))
    lengths = graph.node("ReduceSum", "lengths", ["attention_mask", one], keepdims=0)
    last = graph.node("Cast", "last", [graph.node("Sub", "less", [lengths, one])], to=TensorProto.INT32)
    total = graph.node(
        "Cast", "total", [graph.node("ReduceMax", "most", [lengths], keepdims=0)], to=TensorProto.INT32
    )

    residual = graph.node("Gather", "embed", [graph.constant(outside["embed"]), "input_ids"])
    first = [residual, graph.constant(layers[0]["attn_norm"])]
    x = graph.node("SimplifiedLayerNormalization", "norm", first, epsilon=spec.norm_eps)
    for n, w in enumerate(layers):
        x = graph.linear(f"qkv{n}", x, np.concatenate([w["q"], w["k"], w["v"]]))
        past, present = ([f"{name}.{n}.key", f"{name}.{n}.value"] for name in ("past_key_values", "present"))
        settings = {"num_heads": spec.heads, "kv_num_heads": spec.kv_heads, "do_rotary": 1}
        settings |= attention if n == count - 1 else {}
        inputs, outputs = [x, "", "", *past, last, total, *tables], [f"attn{n}", *present]
        x = graph.node("GroupQueryAttention", f"attention{n}", inputs, outputs, MICROSOFT, **settings)
        x = graph.linear(f"o{n}", x, w["attn_out"])
        x, residual = graph.skip_norm(f"mlp_norm{n}", residual, x, w["mlp_norm"], spec.norm_eps)
        gate, up = (graph.linear(f"{name}{n}", x, w[name]) for name in ("gate", "up"))
        gate = graph.node("Mul", f"silu{n}", [gate, graph.node("Sigmoid", f"sigmoid{n}", [gate])])
        x = graph.linear(f"down{n}", graph.node("Mul", f"act{n}", [gate, up]), w["mlp_out"])
        weight = layers[n + 1]["attn_norm"] if n + 1 < count else outside["final_norm"]
        x, residual = graph.skip_norm(f"next_norm{n}", residual, x, weight, spec.norm_eps, n + 1 < count)
    graph.linear("head", x, outside["logits"], ["logits"])

    def caches(name, length):
        shape = ["batch", spec.kv_heads, length, "channels"]
        names = [f"{name}.{n}.{part}" for part in ("key", "value") for n in range(count)]
        return [helper.make_tensor_value_info(each, TensorProto.FLOAT, shape) for each in names]

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *caches("past_key_values", "past"),
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "length", spec.vocab])
    made = helper.make_graph(
        graph.nodes, "llama", inputs, [logits, *caches("present", "total")], graph.weights
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    model = helper.make_model(made, opset_imports=opsets, ir_version=10)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path
