"""Our names for a node of a compiled graph: its module, its layer, and the tensor that it goes into."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from bisect_hooks.core.compiled import Operator, Part
from bisect_hooks.core.names import is_within
from bisect_hooks.engines.torch.layout import Layout, layer_of
from bisect_hooks.engines.torch.rope import ROTATE

_FRAME = re.compile(r'File "(.+)", line (\d+), in .+\n(.*)')
_ROTATED = {"q": "q_rope", "q_norm": "q_rope", "k": "k_rope", "k_norm": "k_rope"}
_BEFORE_PROJECTION = {"attn_out": "attn", "mlp_out": "act"}


class GraphNames:
    def __init__(self, model: Any, layout: Layout) -> None:
        self._layout, self._layer_paths = layout, layout.layer_paths
        # By a module's path.
        self._inputs = {m.path: m.input for m in layout.members if m.input and m.layer is not None}
        self._outputs = {m.path: m.output for m in layout.members if m.output}
        for point in layout.points:
            (self._inputs if point.at == "input" else self._outputs)[point.path] = point.tensors[0]
        ends = {id(model.get_input_embeddings()): "embed", id(model.get_output_embeddings()): "logits"}
        self._outputs |= {path: ends[id(m)] for path, m in model.named_modules() if id(m) in ends}

    def holds_layers(self, path: str) -> bool:
        first = self._layout.layers[0].path
        return path != first and is_within(first, path)

    def part(self, path: str) -> Part:
        around = [module for module in self._outputs if is_within(path, module)]
        return Part(path, self._layer(path), self._outputs[max(around, key=len)] if around else "logits")

    def place(self, node: Node, paths: Mapping[Node, str]) -> tuple[str, int | None, str]:
        """Its module, layer and tensor. `paths` has the innermost module of each node."""
        path = paths[node]
        layer = self._layer(path)
        if ROTATE in (node.stack_trace or "") and (rotated := self._rotated(node, paths)):
            return path, layer, rotated
        for value in _reached_from(node):
            for user in value.users:
                if user.op == "output":
                    continue
                if layer is None and (reader := self._attention_around(paths[user])):
                    return reader, self._layer(reader), "attn"  # a mask or a RoPE table, which layers share
                if self._layer(paths[value]) == layer and (name := self._between(paths[value], paths[user])):
                    return path, layer, name
        # The graph ends within a block, so this is on its way to the block's last projection.
        tensor = self.part(path).tensor
        before = _BEFORE_PROJECTION.get(tensor)
        has_it = any(point.layer == layer and point.tensors == (before,) for point in self._layout.points)
        return path, layer, before if before and has_it else tensor

    def _between(self, maker: str, user: str) -> str | None:
        """The name of a value that one module makes and another uses."""
        left = [path for path in self._outputs if is_within(maker, path) and not is_within(user, path)]
        entered = [path for path in self._inputs if is_within(user, path) and not is_within(maker, path)]
        if left:
            return self._outputs[max(left, key=len)]
        return self._inputs[min(entered, key=len)] if entered else None

    def _rotated(self, node: Node, paths: Mapping[Node, str]) -> str | None:
        """Whether it is the query or the key, by the projection that its first operands come from."""
        while paths[node] not in self._outputs or self._outputs[paths[node]] not in _ROTATED:
            if not node.all_input_nodes or self._layer(paths[node]) is None:
                return None
            node = node.all_input_nodes[0]
        return _ROTATED[self._outputs[paths[node]]]

    def _layer(self, path: str) -> int | None:
        return layer_of(path, self._layer_paths)

    def _attention_around(self, path: str) -> str | None:
        layer = self._layer(path)
        attention = None if layer is None else self._layout.layers[layer].attention
        return attention.path if attention and is_within(path, attention.path) else None


def _reached_from(node: Node) -> Iterator[Node]:
    """It, and all that depends on it, in order."""
    reached = {node}
    for later in node.graph.nodes:
        if later is node or reached.intersection(later.all_input_nodes):
            reached.add(later)
            yield later


def operator_of(node: Node) -> Operator:
    """With the line that calls it, outside torch itself."""
    torch_folder = Path(torch.__file__).parent
    frames = [
        (file, number, code)
        for file, number, code in _FRAME.findall(node.stack_trace or "")
        if torch_folder not in Path(file).parents
    ]
    file, number, code = frames[-1] if frames else ("", "0", "")
    return Operator(getattr(node.target, "__name__", str(node.target)), file, int(number), code.strip())
