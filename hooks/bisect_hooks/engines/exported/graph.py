"""A graph as data flows through it, whichever file it came from. Operators go by ONNX's names."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bisect_hooks.core.formats import FLOATS, coarsest
from bisect_hooks.engines.exported.constants import Constant

QUANTISERS = ("QuantizeLinear", "FakeQuantize")
PASSING = ("Cast", "Identity", "Dropout", "DequantizeLinear", *QUANTISERS)  # the same values, up to rounding
_READ_ONLY_SHAPES = ("Shape", "Size")


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    name: str
    inputs: tuple[str, ...]  # an empty name is an input left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    scope: str = ""  # the path of the module that it was exported from, where the exporter has kept that

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    @property
    def is_hidden(self) -> bool:
        """Its output stays inside a fused operator."""
        return bool(self.attributes.get("hidden"))

    @property
    def has_one_scale(self) -> bool:
        """Its whole input is rounded to one grid of 8 bits."""
        return bool(self.attributes.get("one_scale"))


@dataclass(frozen=True)
class Port:
    dtype: np.dtype
    shape: tuple[int | None, ...]  # None where any size will do


@dataclass
class Graph:
    nodes: list[Node]  # in order of execution
    constants: dict[str, Constant]
    inputs: dict[str, Port]
    outputs: tuple[str, ...]
    format: str = "float32"  # of its activations
    # Sums that a fused operator makes and never shows, each with its two terms.
    sums: dict[str, tuple[str, str]] = field(default_factory=dict)
    states: tuple[str, ...] = ()  # what the runtime keeps from call to call by itself

    @property
    def format_of_factors(self) -> str:
        """A converter that narrows the weights may narrow scales and RoPE's frequencies with them."""
        operands = (name for node in self.nodes if node.kind in ("Mul", "Div", "Add") for name in node.inputs)
        factors = (self.constants[name] for name in operands if name in self.constants)
        formats = (each.format for each in factors if math.prod(each.shape) == 1 and each.format in FLOATS)
        return coarsest([self.format, *formats])


class Flow:
    """The *activations*: the tensors whose values come from those of one input. Masks and shapes are none."""

    def __init__(self, graph: Graph, source: str) -> None:
        self.graph, self.source = graph, source
        self.nodes: list[Node] = []
        self.maker: dict[str, Node] = {}
        self.readers: dict[str, list[Node]] = {source: []}
        self.order = {source: 0}
        self._gateway: dict[str, str] = {}
        for node in graph.nodes:
            operands = self.operands(node)
            if not operands or node.kind in _READ_ONLY_SHAPES:
                continue
            self.nodes.append(node)
            for operand in operands:
                self.readers[operand].append(node)
            for output in filter(None, node.outputs):
                self.maker[output], self.readers[output], self.order[output] = node, [], len(self.order)
                self._gateway[output] = functools.reduce(self._common_gateway, operands)

    def operands(self, node: Node) -> list[str]:
        return [name for name in dict.fromkeys(node.inputs) if name in self.order]

    def gateway(self, tensor: str) -> str:
        """The last tensor before this one through which all that it knows of the source has come."""
        return self._gateway.get(tensor, self.source)

    def trunk(self, tensor: str) -> list[str]:
        """All such tensors, from the source to this one. Of a transformer's output, that is the residual stream."""
        found = [tensor]
        while found[-1] != self.source:
            found.append(self.gateway(found[-1]))
        return found[::-1]

    def upstream(self, tensors: Iterable[str], stops: Collection[str]) -> set[str]:
        """These tensors and all that they are made from, as far back as `stops`."""
        found, waiting = set(), [name for name in tensors if name in self.order]
        while waiting:
            tensor = waiting.pop()
            if tensor not in found:
                found.add(tensor)
                if tensor not in stops and tensor in self.maker:
                    waiting += self.operands(self.maker[tensor])
        return found

    def before(self, tensor: str, kinds: Collection[str] = PASSING) -> str:
        """The tensor from which operators of these kinds alone have made this one."""
        while (node := self.maker.get(tensor)) and node.kind in kinds:
            tensor = self.operands(node)[0]
        return tensor

    def after(self, tensor: str, kinds: Collection[str] = PASSING) -> list[Node]:
        """Its readers, looking through operators of these kinds."""
        while len(readers := self.readers[tensor]) == 1 and readers[0].kind in kinds:
            tensor = readers[0].outputs[0]
        return readers

    def is_made_by(self, tensor: str, kinds: Collection[str], operands: int) -> bool:
        node = self.maker.get(tensor)
        return node is not None and node.kind in kinds and len(self.operands(node)) == operands

    def _common_gateway(self, first: str, second: str) -> str:
        while first != second:
            if self.order[first] > self.order[second]:
                first = self._gateway[first]
            else:
                second = self._gateway[second]
        return first


def scope_in_name(name: str) -> str:
    """torch's older exporter names a node `/a/b.0/c/MatMul`, for the module `a.b.0.c`."""
    return ".".join(name.split("/")[1:-1]) if name.startswith("/") else ""


def fold(node: Node, constants: dict[str, Constant]) -> Constant | None:
    """What a node makes, if that is a weight in another type or shape."""
    given = [constants.get(name) for name in node.inputs if name]
    known = [each for each in given if each]
    if not known or len(known) < len(given):
        return None
    first, *others = known
    if node.kind in ("Identity", "Cast"):
        return first.cast(node.attributes.get("format", ""))
    if node.kind == "Transpose":
        axes = others[0].read().tolist() if others else node.attributes.get("perm")
        return first.rearranged(lambda values: values.transpose(axes or None))
    if node.kind == "Reshape" and others:
        sizes = others[0].read().ravel().tolist()  # 0 keeps an axis as it is
        shape = [size or first.shape[axis] for axis, size in enumerate(sizes)]
        return first.rearranged(lambda values: values.reshape(shape))
    return None
