"""Reads an `.onnx` file as a Graph, and makes the copy of it that shows its inner tensors."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.exported.constants import INTEGERS, Constant
from bisect_hooks.engines.exported.graph import Graph, Node, Port, scope_in_name
from bisect_hooks.engines.exported.onnx_operators import plain_graph

_FORMATS = {
    onnx.TensorProto.DOUBLE: "float32",
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.BFLOAT16: "bfloat16",
    onnx.TensorProto.FLOAT8E4M3FN: "float8_e4m3",
    onnx.TensorProto.FLOAT8E5M2: "float8_e5m2",
}
_MODULE_PATHS = "pkg.torch.onnx.name_scopes"


class OnnxFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError:
            self._model = onnx.ModelProto()
        if not self._model.graph.node:
            raise Refusal(f"{path} is no ONNX model, or is cut short. Export or download it again.")
        self._data: dict[str, np.ndarray] = {}
        self._external_tensors: list[Any] = []
        self.graph = self._read()
        self.data_folder = self._gather_data()

    @property
    def size(self) -> int:
        return self.path.stat().st_size + sum(data.size for data in self._data.values())

    def showing(self, tensors: Collection[str]) -> bytes:
        outputs, count = self._model.graph.output, len(self.graph.outputs)
        outputs.extend(onnx.ValueInfoProto(name=name) for name in tensors if name not in self.graph.outputs)
        try:
            return self._model.SerializeToString()
        finally:
            del outputs[count:]

    def _gather_data(self) -> Path:
        """The folder in which a copy of the graph finds the weights, under the names that they have there.

        In the hub's cache both are links. As in ONNX Runtime, they must then lead into the same folder.
        """
        real = {name: (self.path.parent / name).resolve() for name in self._data}
        for folder in (self.path.parent.resolve(), self.path.resolve().parent):
            if all(file.is_relative_to(folder) for file in real.values()):
                for entry in (entry for tensor in self._external_tensors for entry in tensor.external_data):
                    if entry.key == "location":
                        entry.value = real[entry.value].relative_to(folder).as_posix()
                return folder
        raise Refusal(f"{self.path} has links to weights outside its own folder. Put the files beside it.")

    def _read(self) -> Graph:
        graph, nodes = self._model.graph, []
        constants = {tensor.name: self._constant(tensor.name, tensor) for tensor in graph.initializer}
        for node in graph.node:
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            if node.op_type == "Constant" and "value" in attributes:
                constants[node.output[0]] = self._constant(node.output[0], attributes["value"])
                continue
            if node.op_type == "Cast":
                attributes["format"] = _FORMATS.get(attributes["to"], INTEGERS)
            name = node.name or f"{node.op_type} {node.output[0]}"
            nodes.append(
                Node(node.op_type, name, tuple(node.input), tuple(node.output), attributes, _scope(node))
            )
        inputs = {each.name: _port(each) for each in graph.input if each.name not in constants}
        outputs = tuple(each.name for each in graph.output)
        return plain_graph(Graph(_in_order(nodes), constants, inputs, outputs))

    def _constant(self, name: str, tensor: Any) -> Constant:
        read = functools.partial(onnx.numpy_helper.to_array, tensor)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            read = functools.partial(_from_bytes, tensor, self._external(tensor))
        return Constant(name, tuple(tensor.dims), _FORMATS.get(tensor.data_type, INTEGERS), read)

    def _external(self, tensor: Any) -> np.ndarray:
        """Mapped, since onnx's own reader would keep a copy in the graph."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name = entries.get("location", "")
        if Path(name).anchor or ".." in Path(name).parts:
            raise Refusal(f"{self.path} names weights outside its own folder ({name}). Export it again.")
        file = self.path.parent / name
        if name not in self._data:
            if not file.is_file() or not file.stat().st_size:
                raise Refusal(f"{self.path} keeps its weights in {name}, which is missing. Put it beside it.")
            self._data[name] = np.memmap(file, np.uint8, "r")
        width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        start = int(entries.get("offset", 0))
        length = int(entries.get("length", math.prod(tensor.dims) * width))
        if start + length > self._data[name].size:
            raise Refusal(f"{file} is cut short. Export or download it again.")
        self._external_tensors.append(tensor)
        return self._data[name][start : start + length]


def _from_bytes(tensor: Any, data: np.ndarray) -> np.ndarray:
    if tensor.data_type in _FORMATS:
        return data.view(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tuple(tensor.dims))
    whole = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
    return onnx.numpy_helper.to_array(whole)


def _port(value: Any) -> Port:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise Refusal(f"The graph's input {value.name} is no tensor. Export the model with flat inputs.")
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    return Port(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _scope(node: Any) -> str:
    """torch's newer exporter lists the modules round a node, outermost first, and then the node itself."""
    for entry in node.metadata_props:
        if entry.key == _MODULE_PATHS and re.fullmatch(r"\[('[\w.]*'(, )?)+\]", entry.value):
            *modules, _ = ast.literal_eval(entry.value)
            return modules[-1] if modules else ""
    return scope_in_name(node.name)


def _in_order(nodes: list[Node]) -> list[Node]:
    """The format asks for this, but some converters append the nodes that they add."""
    makers = {output: node for node in nodes for output in node.outputs if output}
    ordered: dict[Node, None] = {}
    seen: set[Node] = set()
    waiting = nodes[::-1]
    while waiting:
        node = waiting[-1]
        if node in seen:
            ordered.setdefault(waiting.pop())
        else:
            seen.add(node)
            waiting += [makers[name] for name in node.inputs if name in makers and makers[name] not in seen]
    return list(ordered)
