"""Exports a checkpoint with Optimum's names and layouts, and converts the graph as people do."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import onnx

from bisect_hooks.engines.onnx.settings import NO_TELEMETRY as QUIET_ONNX
from bisect_hooks.engines.openvino.settings import NO_TELEMETRY as QUIET_OPENVINO

# A worker is started with these. Here the runtimes are loaded without one.
os.environ.update(QUIET_ONNX)
with mock.patch.dict(os.environ, QUIET_OPENVINO):
    import openvino

_BATCH_AND_LENGTH = {0: "batch", 1: "length"}


def export_decoder(checkpoint: Path | str, path: Path, cache: bool = True) -> Path:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        held = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            held.update(past[2 * layer], past[2 * layer + 1], layer)
            held.layers[layer].keys, held.layers[layer].values = past[2 * layer : 2 * layer + 2]
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=held).logits
        return logits, *(part for layer in held.layers if cache for part in (layer.keys, layer.values))

    ids = torch.arange(5, 11).reshape(2, 3)
    with torch.no_grad():
        layers = model(ids[:, :2], past_key_values=transformers.DynamicCache()).past_key_values.layers
    past = [part for layer in layers if cache for part in (layer.keys, layer.values)]
    names = [f"{n // 2}.{('key', 'value')[n % 2]}" for n in range(len(past))]
    start = 2 if cache else 0
    mask, positions = torch.ones(2, start + 3, dtype=torch.long), torch.arange(start, start + 3).repeat(2, 1)
    mask[0, 0] = 0
    inputs = {
        "input_ids": (ids, _BATCH_AND_LENGTH),
        "attention_mask": (mask, {0: "batch", 1: "total"}),
        "position_ids": (positions, _BATCH_AND_LENGTH),
        **{f"past_key_values.{name}": (each, {0: "batch", 2: "past"}) for name, each in zip(names, past)},
    }
    outputs = {"logits": _BATCH_AND_LENGTH, **{f"present.{name}": {0: "batch", 2: "total"} for name in names}}
    return _export(model, forward, inputs, outputs, path)


def export_encoder(checkpoint: Path | str, path: Path) -> Path:
    import torch
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(checkpoint).architectures[0])
    model = kind.from_pretrained(checkpoint, dtype=torch.float32).eval()
    ids, mask = torch.arange(5, 19).reshape(2, 7), torch.ones(2, 7, dtype=torch.long)
    mask[0, -1] = 0
    inputs = {"input_ids": (ids, _BATCH_AND_LENGTH), "attention_mask": (mask, _BATCH_AND_LENGTH)}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros_like(ids), _BATCH_AND_LENGTH
    with torch.no_grad():
        name, output = next(iter(model(ids).items()))
    axes = _BATCH_AND_LENGTH if output.ndim == 3 else {0: "batch"}
    return _export(model, lambda *given: model(**dict(zip(inputs, given)))[0], inputs, {name: axes}, path)


def export_image_encoder(checkpoint: Path | str, path: Path) -> Path:
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(
        checkpoint, dtype=torch.float32
    ).eval()
    pixels, batch = torch.zeros(1, 3, model.config.image_size, model.config.image_size), {0: "batch"}
    return _export(
        model, lambda given: model(given)[0], {"pixel_values": (pixels, batch)}, {"logits": batch}, path
    )


def _export(model: Any, forward: Any, inputs: dict[str, Any], outputs: dict[str, Any], path: Path) -> Path:
    import torch

    wrapper = torch.nn.Module()
    wrapper.model, wrapper.forward = model, forward
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            wrapper.eval(),
            tuple(example for example, _ in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | outputs,
            opset_version=18,
            dynamo=False,
        )
    return path


def _beside(path: Path, word: str, suffix: str = ".onnx") -> Path:
    return path.with_name(f"{path.stem}-{word}{suffix}")


def anonymous(path: Path) -> Path:
    """With no name left that tells which module a node or a weight came from."""
    model, names = onnx.load(path), {"": ""}
    graph = model.graph
    names |= {port.name: port.name for port in (*graph.input, *graph.output)}
    del graph.value_info[:]
    for tensor in graph.initializer:
        tensor.name = names.setdefault(tensor.name, f"t{len(names)}")
    for number, node in enumerate(graph.node):
        node.name = f"n{number}"
        for tensors in (node.input, node.output):
            tensors[:] = [names.setdefault(name, f"t{len(names)}") for name in tensors]
    onnx.save(model, result := _beside(path, "anonymous"))
    return result


def with_external_data(path: Path) -> Path:
    result = _beside(path, "external")
    onnx.save(onnx.load(path), result, save_as_external_data=True, location=f"{result.name}_data")
    return result


def in_float16(path: Path) -> Path:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(path))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=False)
    model.save_model_to_file(str(result := _beside(path, "float16")))
    return result


def in_int8(path: Path, per_channel: bool = False) -> Path:
    """Of 7 bits' range, since a CPU without VNNI saturates on more."""
    from onnxruntime.quantization import quantize_dynamic

    result = _beside(path, "int8-by-channel" if per_channel else "int8")
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(path, result, per_channel=per_channel, reduce_range=True, extra_options=options)
    return result


def on_fixed_grids(path: Path) -> Path:
    """An encoder in the QDQ form, calibrated on every token of a tiny vocabulary."""
    from onnxruntime.quantization import quantize_static

    ids = np.arange(128).reshape(-1, 8)
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    batches = iter([{port.name: given[port.name] for port in onnx.load(path).graph.input}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(
        path, result := _beside(path, "qdq"), reader, op_types_to_quantize=["MatMul"], reduce_range=True
    )
    return result


def fused(path: Path, kind: str, heads: int, hidden: int) -> Path:
    """By ONNX Runtime's optimiser for transformers, as Optimum's O2 does. `kind` is `bert` or `gpt2`."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(path), kind, heads, hidden, opt_level=1).save_model_to_file(
        str(result := _beside(path, "fused"))
    )
    return result


def as_openvino(path: Path, float16: bool = False) -> Path:
    model = openvino.Core().read_model(path)
    openvino.save_model(model, result := _beside(path, "float16" if float16 else "ir", ".xml"), float16)
    return result


def as_stateful(path: Path) -> Path:
    """With the cache kept inside the model, as Optimum exports decoders for OpenVINO."""
    from openvino import opset13, passes

    model = openvino.Core().read_model(path)
    past = {port.any_name: port.partial_shape for port in model.inputs if port.any_name.startswith("past")}
    manager = passes.Manager()
    manager.register_pass(
        passes.MakeStateful({name: name.replace("past_key_values", "present") for name in past})
    )
    manager.run_passes(model)
    batch = opset13.gather(opset13.shape_of(model.input("input_ids")), [0], 0)
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            _, heads, _, channels = node.get_output_partial_shape(0)
            shape = opset13.concat(
                [batch, opset13.constant([heads.get_length(), 0, channels.get_length()])], 0
            )
            node.set_arguments([opset13.broadcast(opset13.constant(0.0, openvino.Type.f32), shape)])
    model.validate_nodes_and_infer_types()
    openvino.save_model(model, result := _beside(path, "stateful", ".xml"), False)
    return result
