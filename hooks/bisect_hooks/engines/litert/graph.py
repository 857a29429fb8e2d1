"""One signature's operators, with composites opened, and the ways to walk along them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from bisect_hooks.engines.litert.flatbuffer import composite_name, indices, inlined

LAYOUT = frozenset({"RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS", "CAST"})  # they compute nothing
LINEAR = "FULLY_CONNECTED"
DTYPES = {
    name: np.dtype(name.lower()) for name in ("FLOAT32", "FLOAT16", "INT8", "UINT8", "INT32", "INT64", "BOOL")
}


class Unfamiliar(Exception):
    """The graph does something that we have no word for. The message is a noun phrase."""


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    inputs: list[int]
    output: int
    options: Any


class Graph:
    """Tensors go by their number. An activation is one that depends on the tokens."""

    def __init__(self, model: Any, signature: Any) -> None:
        own = model.subgraphs[signature.subgraphIndex]
        flat = inlined(model, own)
        self.key: str = signature.signatureKey.decode()
        self.tensors, self._buffers = flat.tensors, model.buffers
        self.outside_composites = len(own.tensors)  # the tensors below this number
        self.composites = {name for name in map(composite_name, own.operators) if name}
        self.inputs = {entry.name.decode(): entry.tensorIndex for entry in signature.inputs or ()}
        self.outputs = {entry.name.decode(): entry.tensorIndex for entry in signature.outputs or ()}
        self.maker: dict[int, Operator] = {}
        self.users: dict[int, list[Operator]] = defaultdict(list)
        self.activations = {self.inputs[name] for name in ("tokens", "embeddings") if name in self.inputs}
        kinds = [
            flatbuffer_utils.opcode_to_name(model, n) or "CUSTOM" for n in range(len(model.operatorCodes))
        ]
        for raw in flat.operators:
            inputs, outputs = indices(raw.inputs), indices(raw.outputs)
            if any(index in self.maker or index in self.users or index in inputs for index in outputs):
                raise ValueError("the operators are not in the order of their dataflow")
            for output in outputs:
                operator = self.maker[output] = Operator(
                    kinds[raw.opcodeIndex], inputs, output, raw.builtinOptions
                )
                for index in dict.fromkeys(inputs):
                    self.users[index].append(operator)
            if self.activations.intersection(inputs):
                self.activations.update(outputs)

    def shape(self, tensor: int) -> tuple[int, ...]:
        return tuple(indices(self.tensors[tensor].shape))

    def type(self, tensor: int) -> str:
        return flatbuffer_utils.type_to_name(self.tensors[tensor].type)

    def name(self, tensor: int) -> str:
        return (self.tensors[tensor].name or b"").decode(errors="replace")

    def bytes(self, tensor: int) -> np.ndarray | None:
        data = self._buffers[self.tensors[tensor].buffer].data if tensor >= 0 else None
        return data if data is not None and len(data) else None

    def constant(self, tensor: int) -> np.ndarray | None:
        """Flat, and as stored."""
        while (operator := self.maker.get(tensor)) and operator.kind in ("RESHAPE", "DEQUANTIZE", "CAST"):
            tensor = operator.inputs[0]
        data = self.bytes(tensor)
        return (
            data.view(DTYPES[self.type(tensor)]) if data is not None and self.type(tensor) in DTYPES else None
        )

    def scalar(self, operator: Operator) -> float | None:
        """Its operand that is one number."""
        values = (self.constant(index) for index in operator.inputs)
        return next((float(value[0]) for value in values if value is not None and value.size == 1), None)

    def variable(self, operator: Operator) -> int:
        """Its first operand that is not a constant."""
        return next((i for i in operator.inputs if self.constant(i) is None), operator.inputs[0])

    def source(self, tensor: int) -> int:
        """The tensor that this one is a rearrangement of."""
        while (operator := self.maker.get(tensor)) and operator.kind in LAYOUT:
            tensor = operator.inputs[0]
        return tensor

    def made_by(self, tensor: int, *kinds: str) -> Operator | None:
        operator = self.maker.get(self.source(tensor))
        return operator if operator and operator.kind in kinds else None

    def used_by(self, tensor: int, *kinds: str) -> list[Operator]:
        """The operators of those kinds that take the tensor, or a rearrangement of it."""
        found = []
        for operator in self.users.get(tensor, ()):
            if operator.kind in LAYOUT:
                found += self.used_by(operator.output, *kinds)
            elif operator.kind in kinds:
                found.append(operator)
        return found

    def unscaled(self, tensor: int) -> tuple[int, float]:
        """Back through rearrangements and constant factors: where that ends, and the factors' product."""
        product = 1.0
        while (operator := self.made_by(tensor, "MUL", "DIV")) and (factor := self.scalar(operator)):
            product *= factor if operator.kind == "MUL" else 1 / factor
            tensor = self.variable(operator)
        return self.source(tensor), product

    def upstream(self, tensor: int, ends: Collection[int] = ()) -> list[Operator]:
        """The operators that lead to it, as far back as the nearest linears (included) or `ends`."""
        found: dict[int, Operator] = {}
        waiting = [tensor]
        while waiting:
            index = waiting.pop()
            if index not in found and index not in ends and (operator := self.maker.get(index)):
                found[index] = operator
                waiting += [] if operator.kind == LINEAR else operator.inputs
        return list(found.values())

    def linears_before(self, tensor: int) -> list[Operator]:
        return [operator for operator in self.upstream(tensor) if operator.kind == LINEAR]

    def linears_after(self, tensor: int) -> list[Operator]:
        """The nearest on each path."""
        seen: dict[int, Operator] = {}
        waiting = [tensor]
        while waiting:
            for operator in self.users.get(waiting.pop(), ()):
                if operator.output not in seen and operator.kind != LINEAR:
                    waiting.append(operator.output)
                seen[operator.output] = operator
        return [operator for operator in seen.values() if operator.kind == LINEAR]

    def by_token(self, tensor: int, values: np.ndarray, tokens: int) -> np.ndarray:
        """[token, channel]: undoes the transposes since the last linear, as a shape cannot tell the axes apart."""
        while (operator := self.maker.get(tensor)) and operator.kind != LINEAR:
            order = self.constant(operator.inputs[1]) if operator.kind == "TRANSPOSE" else None
            if order is not None:
                values = values.reshape(*self.shape(tensor)).transpose(np.argsort(order))
            tensor = next((index for index in operator.inputs if index in self.activations), -1)
        return values.reshape(tokens, -1)


def only(found: list[Any], what: str) -> Any:
    if len(found) != 1:
        raise Unfamiliar(what)
    return found[0]
