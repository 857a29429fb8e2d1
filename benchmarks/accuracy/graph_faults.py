"""Mistakes that an exporter or an optimiser could make, each in one node of an ONNX graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_IN_A_LAYER = re.compile(r"/(?:layers?|h)\.(\d+)/")


class Editable:
    def __init__(self, path: Path) -> None:
        self.model = onnx.load(path)
        self.nodes = self.model.graph.node
        self.weights = {tensor.name: tensor for tensor in self.model.graph.initializer}

    def weight_of(self, node: Any, rank: int) -> str | None:
        return next((n for n in node.input if n in self.weights and len(self.weights[n].dims) == rank), None)

    def change_weight(self, node: Any, rank: int, change: Callable[[np.ndarray], np.ndarray]) -> None:
        """For this node alone."""
        name = self.weight_of(node, rank) or ""
        values = change(numpy_helper.to_array(self.weights[name]))
        self.model.graph.initializer.append(numpy_helper.from_array(values.copy(), f"{name}_1"))
        node.input[list(node.input).index(name)] = f"{name}_1"

    def scale_input(self, node: Any, factor: float) -> None:
        self.model.graph.initializer.append(numpy_helper.from_array(np.array(factor, np.float32), "factor"))
        scaling = helper.make_node("Mul", [node.input[0], "factor"], ["scaled"], f"{node.name}_scale")
        node.input[0] = "scaled"
        self.nodes.insert(list(self.nodes).index(node), scaling)


@dataclass(frozen=True)
class GraphFault:
    fits: Callable[[Editable, Any], object]
    plant: Callable[[Editable, Any], None]


def _of_kind(*kinds: str) -> Callable[[Editable, Any], bool]:
    return lambda graph, node: node.op_type in kinds


def _set(name: str, value: float) -> Callable[[Editable, Any], None]:
    def plant(graph: Editable, node: Any) -> None:
        node.attribute.remove(next(each for each in node.attribute if each.name == name))
        node.attribute.append(helper.make_attribute(name, value))

    return plant


def _become(kind: str) -> Callable[[Editable, Any], None]:
    return lambda graph, node: setattr(node, "op_type", kind)


def _keep_first_input(graph: Editable, node: Any) -> None:
    node.op_type = "Identity"
    del node.input[1:]


def _swap_inputs(graph: Editable, node: Any) -> None:
    node.input[:] = node.input[::-1]


def _is_linear(graph: Editable, node: Any) -> bool:
    return node.op_type in ("MatMul", "Gemm") and graph.weight_of(node, 2) is not None


def _is_square(graph: Editable, node: Any) -> bool:
    return _is_linear(graph, node) and len(set(graph.weights[graph.weight_of(node, 2) or ""].dims)) == 1


def _adds_the_mask(graph: Editable, node: Any) -> bool:
    readers = [other.op_type for other in graph.nodes if node.output[0] in other.input]
    return node.op_type == "Add" and readers == ["Softmax"]


FAULTS = {
    "a norm's epsilon": GraphFault(_of_kind("LayerNormalization"), _set("epsilon", 0.05)),
    "a norm's root left out": GraphFault(
        lambda graph, node: node.op_type == "Sqrt" and "norm" in node.name.lower(), _become("Identity")
    ),
    "another activation": GraphFault(_of_kind("Erf", "Sigmoid", "Relu", "Tanh"), _become("Softsign")),
    "softmax over the heads": GraphFault(_of_kind("Softmax"), _set("axis", 1)),
    "attention's scale": GraphFault(_of_kind("Softmax"), lambda graph, node: graph.scale_input(node, 1.1)),
    "the mask left out": GraphFault(_adds_the_mask, _keep_first_input),
    "RoPE's sign": GraphFault(_of_kind("Neg"), _become("Identity")),
    "the cache's order": GraphFault(
        lambda graph, node: node.op_type == "Concat" and node.output[0].startswith("present"), _swap_inputs
    ),
    "a matrix transposed": GraphFault(
        _is_square, lambda graph, node: graph.change_weight(node, 2, np.transpose)
    ),
    "a matrix 2% off": GraphFault(
        _is_linear, lambda graph, node: graph.change_weight(node, 2, lambda values: values * 1.02)
    ),
    "a bias zeroed": GraphFault(
        lambda graph, node: node.op_type in ("Add", "Gemm") and graph.weight_of(node, 1),
        lambda graph, node: graph.change_weight(node, 1, np.zeros_like),
    ),
}


def places(path: Path, fault: str) -> Iterator[tuple[str, int]]:
    """The name and layer of each node that could have this fault."""
    graph = Editable(path)
    for node in graph.nodes:
        if (layer := _IN_A_LAYER.search(node.name)) and FAULTS[fault].fits(graph, node):
            yield node.name, int(layer[1])


def planted(path: Path, fault: str, name: str, result: Path) -> Path:
    graph = Editable(path)
    FAULTS[fault].plant(graph, next(node for node in graph.nodes if node.name == name))
    onnx.save(graph.model, result)
    return result


def module_of(name: str) -> str:
    """The path of the module that a node of `exports` came from."""
    return ".".join(name.split("/")[2:-1])
