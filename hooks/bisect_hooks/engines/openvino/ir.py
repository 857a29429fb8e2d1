"""Reads a model in OpenVINO's own format as a Graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from bisect_hooks.core.formats import FLOATS, coarsest
from bisect_hooks.engines.exported.constants import INTEGERS, Constant
from bisect_hooks.engines.exported.graph import Graph, Node, Port, fold, scope_in_name

FORMATS = {
    "f64": "float32",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3",
    "f8e5m2": "float8_e5m2",
}
_AS_IN_ONNX = {
    "Multiply": "Mul",
    "Divide": "Div",
    "Subtract": "Sub",
    "Convert": "Cast",
    "ConvertLike": "Cast",
    "ShapeOf": "Shape",
    "VariadicSplit": "Split",
    "StridedSlice": "Slice",
}
_MODULE = "__module."  # begins the name of a node that came from torch


class IntermediateRepresentation:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._names: dict[tuple[int, int], str] = {}  # by a node's id and the number of its output
        self._outputs: dict[str, Any] = {}
        self.graph = self._read()

    def showing(self, tensors: Collection[str]) -> Any:
        for name in tensors:
            self._outputs[name].get_tensor().add_names({name})
        copy = self._model.clone()
        copy.add_outputs(list(tensors))
        return copy

    def _read(self) -> Graph:
        for port in (*self._model.inputs, *(result.input_value(0) for result in self._model.get_results())):
            if names := port.get_names():
                self._names[_key(port)] = _best_of(names)
        constants: dict[str, Constant] = {}
        nodes, formats = [], []
        for operator in self._model.get_ordered_ops():
            outputs = tuple(map(self._name, operator.outputs()))
            if operator.get_type_name() == "Constant":
                if constant := _constant(operator):
                    constants[outputs[0]] = constant
                continue
            node = _node(operator, tuple(map(self._name, operator.input_values())), outputs)
            node = _without_ones(node, constants)
            if constant := fold(node, constants) or _dequantised(node, constants):
                constants[outputs[0]] = constant
            elif node.kind not in ("Parameter", "Result"):
                nodes.append(node)
            if node.kind == "MatMul":
                formats.append(_format_of(operator))
        return Graph(
            nodes,
            constants,
            {self._name(port): _port(port) for port in self._model.inputs},
            tuple(self._name(result.input_value(0)) for result in self._model.get_results()),
            coarsest(format for format in formats if format in FLOATS),
            states=tuple(variable.get_info().variable_id for variable in self._model.get_variables()),
        )

    def _name(self, output: Any) -> str:
        name = self._names.setdefault(_key(output), f"tensor {len(self._names)}")
        self._outputs[name] = output
        return name


def _key(output: Any) -> tuple[int, int]:
    return output.get_node().get_instance_id(), output.get_index()


def _best_of(names: Collection[str]) -> str:
    """A tensor may have several names. `logits` is the one that we look for, and a bare number says nothing."""
    return min(names, key=lambda name: (name.isdecimal(), name != "logits", name))


def _format_of(operator: Any) -> str:
    return FORMATS.get(operator.get_output_element_type(0).get_type_name(), INTEGERS)


def _port(output: Any) -> Port:
    shape = output.get_partial_shape()
    sizes = [size.get_length() if size.is_static else None for size in shape] if shape.rank.is_static else []
    return Port(output.get_element_type().to_dtype(), tuple(sizes))


def _node(operator: Any, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Node:
    kind, name, attributes = operator.get_type_name(), operator.get_friendly_name(), {}
    if kind == "MatMul":
        attributes["transposed"] = operator.get_attributes()["transpose_b"]
    elif kind == "Convert":
        attributes["format"] = _format_of(operator)
    is_from_torch = name.startswith(_MODULE)
    scope = name.removeprefix(_MODULE).split("/")[0] if is_from_torch else scope_in_name(name)
    return Node(_AS_IN_ONNX.get(kind, kind), name, inputs, outputs, attributes, scope)


def _constant(operator: Any) -> Constant | None:
    """None for a type of which we cannot tell what rounding to it costs."""
    kind = operator.get_output_element_type(0)
    if kind.get_type_name() not in FORMATS and not kind.is_integral():
        return None
    format, shape = _format_of(operator), tuple(operator.get_output_shape(0))
    return Constant(operator.get_friendly_name(), shape, format, functools.partial(_values, operator, shape))


def _values(operator: Any, shape: tuple[int, ...]) -> np.ndarray:
    kind = operator.get_output_element_type(0)
    if kind.bitwidth >= 8 and kind.get_type_name() not in ("bf16", "f8e4m3", "f8e5m2"):
        return operator.get_data().reshape(shape)
    return operator.get_data(dtype=np.float32, copy=True).reshape(shape)  # numpy lacks the type


def _without_ones(node: Node, constants: dict[str, Constant]) -> Node:
    """A Gemm that came from ONNX multiplies its product and its bias by one."""
    if node.kind != "Mul":
        return node
    for operand, other in (node.inputs, node.inputs[::-1]):
        factor = constants.get(other)
        if factor and math.prod(factor.shape) == 1 and factor.floats().item() == 1:
            return replace(node, kind="Identity", inputs=(operand,))
    return node


def _dequantised(node: Node, constants: dict[str, Constant]) -> Constant | None:
    """A compressed weight is whole numbers, less a zero point, times a scale."""
    codes, other = constants.get(node.input(0)), constants.get(node.input(1))
    if not codes or not other or codes.format != INTEGERS:
        return None
    if node.kind == "Sub":
        return codes.minus(other)
    return codes.times(other) if node.kind == "Mul" and other.format != INTEGERS else None
