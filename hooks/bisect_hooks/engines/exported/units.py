"""A graph's *units*: the runs of nodes that apply one weight, as a linear, a norm or an embedding does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bisect_hooks.core.types import Weight
from bisect_hooks.engines.exported.constants import INTEGERS, Constant
from bisect_hooks.engines.exported.graph import PASSING, Flow, Node

LINEAR, NORM, TABLE = "linear", "norm", "table"
_PARAMETER = re.compile(r"(?P<path>[\w.]+)\.(weight|bias)\w*")


@dataclass(frozen=True, eq=False)
class Unit:
    kind: str
    node: Node
    weight: Constant  # as transformers lays it out
    bias: Constant | None
    input: str | None
    output: str
    channels: slice | None = None  # of the output, where this is one part of a fused projection

    @property
    def path(self) -> str:
        """That of its module, as far as the file tells."""
        if self.channels:
            return ""
        if self.node.scope:
            return self.node.scope
        for constant in (self.weight, self.bias):
            if constant and (match := _PARAMETER.fullmatch(constant.name)):
                return match["path"]
        return ""

    def parts(self, widths: list[int]) -> Iterator[Unit]:
        start = 0
        for width in widths:
            stop = start + width
            bias = self.bias.rows(start, stop) if self.bias else None
            yield replace(self, weight=self.weight.rows(start, stop), bias=bias, channels=slice(start, stop))
            start = stop

    def weights(self, input_format: str | None) -> Iterator[Weight]:
        """Its weight, then any bias. `input_format` is the runtime's, for a quantised linear."""
        own = self.node.attributes.get("input_format")
        yield self.weight.weight(own or (input_format if self.kind == LINEAR and self.weight.steps else None))
        if self.bias:
            yield self.bias.weight()


def find_units(flow: Flow) -> list[Unit]:
    """In order of execution."""
    found = (_table(flow, node) or _linear(flow, node) or _norm(flow, node) for node in flow.graph.nodes)
    return [unit for unit in found if unit]


def _matrix(flow: Flow, name: str) -> Constant | None:
    constant = flow.graph.constants.get(name)
    return constant if constant and len(constant.shape) == 2 and constant.format != INTEGERS else None


def _vector(flow: Flow, *names: str) -> Constant | None:
    constants = (flow.graph.constants.get(name) for name in names)
    found = next((constant for constant in constants if constant and constant.is_vector), None)
    return found and found.rearranged(lambda values: values.reshape(-1))


def _table(flow: Flow, node: Node) -> Unit | None:
    table = _matrix(flow, node.input(0)) if node.kind == "Gather" else None
    return Unit(TABLE, node, table, None, None, node.outputs[0]) if table else None


def _linear(flow: Flow, node: Node) -> Unit | None:
    matrix = _matrix(flow, node.input(1)) if node.kind == "MatMul" and node.inputs[0] in flow.order else None
    if matrix is None:
        return None
    if not node.attributes.get("transposed"):
        matrix = matrix.rearranged(lambda values: values.T)
    x = flow.before(node.inputs[0])
    # A quantiser that smooths has moved a factor for each channel out of the matrix, into a node of its own.
    scaling = flow.maker[x] if flow.is_made_by(x, ("Mul",), 1) and matrix.steps else None
    if scaling and not _norm(flow, scaling) and (factors := _vector(flow, *scaling.inputs)):
        matrix, x = matrix.scaled(factors), flow.before(flow.gateway(x))
    return _with_bias(flow, Unit(LINEAR, node, matrix, _vector(flow, node.input(2)), x, node.outputs[0]))


def _norm(flow: Flow, node: Node) -> Unit | None:
    operands = flow.operands(node) if node.kind in ("LayerNormalization", "Mul") else []
    scale = _vector(flow, *node.inputs[:2]) if len(operands) == 1 else None
    if scale is None:
        return None
    x = operands[0] if node.kind == "LayerNormalization" else _normalised(flow, operands[0])
    if x is None:
        return None
    x = flow.before(x)
    input = x if x in flow.maker else None
    return _with_bias(flow, Unit(NORM, node, scale, _vector(flow, node.input(2)), input, node.outputs[0]))


def _normalised(flow: Flow, tensor: str) -> str | None:
    """What this tensor is the normalised form of: divided by a statistic of itself, and perhaps centred."""
    tensor = flow.before(tensor)
    if flow.is_made_by(tensor, ("MVN", "LayerNormalization"), 1):
        return flow.gateway(tensor)
    if not flow.is_made_by(tensor, ("Mul", "Div"), 2):
        return None
    x = flow.gateway(tensor)
    between = flow.upstream([tensor], [x]) - {x}
    if not any(flow.maker[each].kind.startswith("Reduce") for each in between):
        return None
    return flow.gateway(flow.before(x)) if flow.is_made_by(flow.before(x), ("Sub",), 2) else x


def _with_bias(flow: Flow, unit: Unit) -> Unit:
    readers = flow.after(unit.output, (*PASSING, "Reshape"))
    if unit.bias or len(readers) != 1 or readers[0].kind != "Add":
        return unit
    add, bias = readers[0], _vector(flow, *readers[0].inputs)
    if len(flow.operands(add)) != 1 or (bias and bias.shape[0] != unit.weight.shape[0]):
        return unit
    node = unit.node
    if add.scope and not node.scope:
        node = replace(node, name=add.name, scope=add.scope)
    # A bias that we cannot read is still part of the output.
    return replace(unit, node=node, bias=bias, output=add.outputs[0])
