"""Spells ONNX Runtime's fused and quantised operators as plain ones. Only our reading changes, never what runs."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from bisect_hooks.core.formats import FLOATS, coarsest
from bisect_hooks.engines.exported.constants import INTEGERS, Constant, number
from bisect_hooks.engines.exported.graph import Graph, Node, fold

_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_NORMS = ("SimplifiedLayerNormalization", "RMSNormalization")
_INT8_PRODUCTS = 4  # the accuracy level at which MatMulNBits rounds its input


def plain_graph(graph: Graph) -> Graph:
    """A `MatMul` may then have a bias as its third input, and the attributes `transposed` (its matrix is
    [out, in]), `input_format`, and `one_scale` (its whole input is rounded to one grid of 8 bits)."""
    return _Rewriter(graph).rewrite()


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._constants = graph, graph.constants
        self._nodes: list[Node] = []
        self._maker = {output: node for node in graph.nodes for output in node.outputs}
        self._dequantisers: dict[str, Node] = {}  # those passed so far, by the whole numbers that they read

    def rewrite(self) -> Graph:
        rules = {
            "DequantizeLinear": self._dequantise,
            "Gemm": self._gemm,
            "FusedMatMul": self._gemm,
            "Mul": self._scaled_integer_product,
            "DynamicQuantizeMatMul": self._dynamic_product,
            "MatMulIntegerToFloat": self._integer_product,
            "MatMulNBits": self._block_product,
            "GatherBlockQuantized": self._block_table,
            "Attention": self._attention,
            "QAttention": self._quantised_attention,
            "MultiHeadAttention": self._biased_attention,
            "EmbedLayerNormalization": self._embedding,
            **dict.fromkeys(("BiasGelu", "FastGelu"), self._biased_activation),
            **dict.fromkeys(_SKIP_NORMS, self._skip_norm),
            **dict.fromkeys(_NORMS, lambda node: replace(node, kind="LayerNormalization")),
        }
        for node in self._graph.nodes:
            if constant := fold(node, self._constants):
                self._constants[node.outputs[0]] = constant
            elif node.kind not in rules:
                self._nodes.append(node)
            elif plain := rules[node.kind](node):
                self._nodes.append(plain)
        return replace(self._graph, nodes=self._nodes, format=self._format())

    def _format(self) -> str:
        """Both operands of a product have one type, so its matrix or its scales tell that of the activations."""
        formats = []
        for node in self._graph.nodes:
            operand = node.input(2 if node.kind == "MatMulNBits" else 1)
            if node.kind in ("MatMul", "Gemm", "MatMulNBits", "Attention") and operand in self._constants:
                cast = self._maker[operand].attributes.get("format") if operand in self._maker else None
                formats.append(cast or self._constants[operand].format)
        return coarsest(format for format in formats if format in FLOATS)

    def _dequantised(self, names: tuple[str, str, str], axis: int, block: int = 0) -> str:
        """`names` are those of the whole numbers, the scale and the zero point. Returns the new constant's."""
        codes, scale, zero = (self._constants.get(name) for name in names)
        if codes is None or scale is None:
            return ""
        if zero:
            codes = codes.minus(zero.spread(codes.shape, axis, block))
        name = "*".join(names)
        self._constants[name] = codes.times(scale.spread(codes.shape, axis, block))
        return name

    def _dequantise(self, node: Node) -> Node | None:
        grid = node.input(1), node.input(2)
        axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
        if name := self._dequantised((node.inputs[0], *grid), axis, block):
            self._constants[node.outputs[0]] = self._constants[name]
            return None
        self._dequantisers[node.inputs[0]] = node
        lookup = self._maker.get(node.inputs[0])
        if lookup and lookup.kind == "Gather" and (table := self._dequantised((lookup.inputs[0], *grid), -1)):
            return replace(lookup, inputs=(table, lookup.inputs[1]), outputs=node.outputs)
        return node

    def _gemm(self, node: Node) -> Node:
        return replace(node, kind="MatMul", attributes={"transposed": node.attributes.get("transB", 0)})

    def _on_one_scale(self, node: Node, x: str, weight: tuple[str, str, str], bias: str = "") -> Node | None:
        rounder = self._maker.get(x)
        x = rounder.inputs[0] if rounder and rounder.kind == "DynamicQuantizeLinear" else x
        matrix = self._dequantised(weight, -1)
        if not matrix:
            return None
        attributes = {"one_scale": True, "input_format": "uint8/row"}
        return replace(node, kind="MatMul", inputs=(x, matrix, bias), attributes=attributes)

    def _scaled_integer_product(self, node: Node) -> Node:
        """Cast(MatMulInteger(x, matrix)) * (x's scale * the matrix's scale)"""
        cast, scales = (self._maker.get(name) for name in node.inputs)
        product = self._maker.get(cast.input(0)) if cast and cast.kind == "Cast" else None
        if not product or product.kind != "MatMulInteger" or not scales:
            return node
        dequantiser = self._dequantisers.get(product.inputs[0])
        of_x = dequantiser.input(1) if dequantiser else ""
        scale = next((name for name in scales.inputs if name in self._constants and name != of_x), "")
        whole = replace(product, outputs=node.outputs)
        weight = product.inputs[1], scale, product.input(3)
        if dequantiser and (matrix := self._dequantised(weight, -1)):
            # x is whole numbers already, as the rows of a quantised table are, so nothing is rounded.
            return replace(whole, kind="MatMul", inputs=(dequantiser.outputs[0], matrix), attributes={})
        return self._on_one_scale(whole, product.inputs[0], weight) or node

    def _dynamic_product(self, node: Node) -> Node:
        weight = node.input(1), node.input(2), node.input(3)
        return self._on_one_scale(node, node.inputs[0], weight, node.input(4)) or node

    def _integer_product(self, node: Node) -> Node:
        weight = node.input(1), node.input(3), node.input(5)
        return self._on_one_scale(node, node.inputs[0], weight, node.input(6)) or node

    def _in_blocks(self, node: Node, codes: Constant, bits: int, block: int, middle: int) -> str:
        """`codes` [row, channel], with the scales and zero points that are a node's third and fourth inputs.

        Codes that are packed into bytes have a `middle`, which is the zero point where the node gives none.
        """
        rows, blocks = codes.shape[0], math.ceil(codes.shape[1] / block)
        scale, zero = self._constants[node.inputs[2]], self._constants.get(node.input(3))
        if zero and zero.format == INTEGERS and middle:
            zero = zero.unpacked(bits, rows, blocks)

        def spread(each: Constant) -> Constant:
            return each.rearranged(lambda values: values.reshape(rows, blocks)).spread(codes.shape, 1, block)

        name = f"{node.outputs[0]}/matrix"
        self._constants[name] = codes.minus(spread(zero) if zero else number(middle)).times(spread(scale))
        return name

    def _block_product(self, node: Node) -> Node:
        if not {node.input(1), node.input(2)} <= self._constants.keys() or node.input(4):
            return node
        bits, block = node.attributes.get("bits", 4), node.attributes["block_size"]
        codes = self._constants[node.inputs[1]].unpacked(bits, node.attributes["N"], node.attributes["K"])
        matrix = self._in_blocks(node, codes, bits, block, 2 ** (bits - 1))
        rounds = node.attributes.get("accuracy_level") == _INT8_PRODUCTS
        attributes = {"transposed": True, "input_format": f"int8/{block}" if rounds else None}
        return replace(
            node, kind="MatMul", inputs=(node.inputs[0], matrix, node.input(5)), attributes=attributes
        )

    def _block_table(self, node: Node) -> Node:
        codes = self._constants.get(node.inputs[0])
        if not codes or len(codes.shape) != 2 or node.attributes.get("quantize_axis", 1) not in (1, -1):
            return node
        bits, middle = node.attributes.get("bits", 4), 0
        if codes.read().dtype == np.uint8:
            codes, middle = codes.unpacked(bits, codes.shape[0], codes.shape[1] * 8 // bits), 2 ** (bits - 1)
        table = self._in_blocks(node, codes, bits, node.attributes.get("block_size", 128), middle)
        return replace(node, kind="Gather", inputs=(table, node.inputs[1]), attributes={})

    def _attention(self, node: Node) -> Node:
        """ONNX Runtime's own operator of this name has the three projections inside it."""
        if node.input(1) not in self._constants:
            return node
        inner = f"{node.outputs[0]}/qkv"
        self._nodes.append(Node("MatMul", node.name, node.inputs[:3], (inner,), {"hidden": True}))
        return replace(node, inputs=(inner,))

    def _quantised_attention(self, node: Node) -> Node:
        matrix = self._dequantised((node.input(1), node.input(4), node.input(7)), -1)
        if not matrix:
            return node
        return self._attention(replace(node, inputs=(node.inputs[0], matrix, node.input(2))))

    def _biased_attention(self, node: Node) -> Node:
        bias = self._constants.get(node.input(3))
        if bias is None or not node.input(2):
            return node
        width, operands = bias.shape[0] // 3, []
        for part, operand in enumerate(node.inputs[:3]):
            name = f"{node.inputs[3]}/{part}"
            self._constants[name] = bias.rows(part * width, (part + 1) * width)
            operands.append(self._with_bias(node, operand, name))
        return replace(node, inputs=(*operands, "", *node.inputs[4:]))

    def _embedding(self, node: Node) -> Node:
        for table in filter(None, node.inputs[2:5]):
            self._nodes.append(
                Node("Gather", node.name, (table, "ids"), (f"{table}/rows",), {"hidden": True})
            )
        return replace(
            node,
            kind="LayerNormalization",
            inputs=(node.inputs[0], *node.inputs[5:7]),
            outputs=node.outputs[:1],
        )

    def _with_bias(self, node: Node, tensor: str, bias: str) -> str:
        return self._sum(node, tensor, bias) if bias in self._constants else tensor

    def _sum(self, node: Node, first: str, second: str, shown_as: str = "") -> str:
        total = shown_as or f"{first}+{second}"
        if not shown_as:
            self._graph.sums[total] = first, second
        self._nodes.append(Node("Add", node.name, (first, second), (total,)))
        return total

    def _biased_activation(self, node: Node) -> Node:
        return replace(node, inputs=(self._with_bias(node, node.inputs[0], node.input(1)),))

    def _skip_norm(self, node: Node) -> Node:
        simplified = "Simplified" in node.kind
        shift, bias = ("", node.input(3)) if simplified else (node.input(3), node.input(4))
        x, skip = node.inputs[:2]
        if skip in self._maker and "MatMul" in self._maker[skip].kind:
            x, skip = skip, x
        shown_as = node.outputs[3] if len(node.outputs) > 3 else ""  # the sum is an optional output
        total = self._sum(node, self._with_bias(node, x, bias), skip, shown_as)
        return replace(
            node, kind="LayerNormalization", inputs=(total, node.inputs[2], shift), outputs=node.outputs[:1]
        )
