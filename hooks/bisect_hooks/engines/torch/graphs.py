"""Looks inside compiled code without hooks.

The backend is given the very graph that it is given when deployed, which now also returns each value that passes
from one module to another. The graph is then run again operator by operator, to check each of those.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import GraphModule, Node

from bisect_hooks.core.compiled import Compiling, Miscompiled, Part, in_any_layer
from bisect_hooks.core.names import is_within
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.graph_names import GraphNames, operator_of
from bisect_hooks.engines.torch.graph_replay import GraphReplay, is_tensor
from bisect_hooks.engines.torch.layout import Layout


class Inspection:
    def __init__(self, model: Any, layout: Layout, asked: Compiling) -> None:
        self._asked, self._names = asked, GraphNames(model, layout)
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._ran: dict[str, None] = {}  # the paths of modules, in order
        self._generation: Generation
        self.wrong: list[Miscompiled] = []

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(self._names.part(path) for path in self._ran if not self._names.holds_layers(path))

    def install(self, stack: ExitStack, generation: Generation) -> None:
        self._generation = generation
        owner = torch._dynamo.output_graph.OutputGraph
        call_backend = owner.call_user_compiler

        def inspecting(output: Any, module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
            return self._compile(partial(call_backend, output), module, examples)

        stack.enter_context(patch.object(owner, "call_user_compiler", inspecting))

    def _compile(self, backend: Callable[..., Any], module: GraphModule, examples: list[Any]) -> Any:
        graph, root = copy.deepcopy(module.graph), self._running()  # the backend may rewrite its own
        stacks = {node: self._stack_of(node, root) for node in graph.nodes}
        of_weights = _of_weights(list(graph.nodes), examples)
        exposed = [
            node
            for node in graph.nodes
            if node.op.startswith("call")
            and is_tensor(node)
            and node not in of_weights
            and _can_be_returned(node)
            and (
                self._is_within(stacks[node][-1], root)
                or any(user.op == "output" or stacks[user] != stacks[node] for user in node.users)
            )
        ]
        returned = len(graph.output_node().args[0])
        _also_return(module, {node.name for node in exposed})
        compiled, replay = backend(module, examples), GraphReplay(module, graph, exposed, self._asked.format)

        def run(*inputs: Any) -> Any:
            generation, now = self._generation, self._running()
            before = replay.copies(inputs)
            results = compiled(*inputs)
            own, values = results[:returned], results[returned:]
            # Layers that are compiled one by one share a graph, which names the first one's modules.
            paths = {node: _moved(stack[-1], root, now) for node, stack in stacks.items()}
            called = dict.fromkeys(path for stack in stacks.values() for path in stack)
            self._ran |= {_moved(path, root, now): None for path in called}
            for node, rows in replay.wrong(before, values, generation):
                module_path, layer, tensor = self._names.place(node, paths)
                if all(earlier.module != module_path for earlier in self.wrong):
                    alone = all(source in exposed or not _computes(source) for source in node.all_input_nodes)
                    self.wrong.append(
                        Miscompiled(
                            request=generation.request.index,
                            step=generation.step,
                            layer=layer,
                            tensor=tensor,
                            module=module_path,
                            maker=paths[node],
                            operator=operator_of(node) if alone else None,
                            **vars(rows),
                        )
                    )
            return own

        return run

    def _running(self) -> str:
        """The path of the innermost module that Python is in: the one that the graph belongs to."""
        frame: Any = sys._getframe()
        while frame is not None:
            if frame.f_code is torch.nn.Module.__call__.__code__:
                module = frame.f_locals["self"]
                if (path := self._paths.get(id(getattr(module, "_orig_mod", module)))) is not None:
                    return path
            frame = frame.f_back
        return ""

    def _stack_of(self, node: Node, root: str) -> tuple[str, ...]:
        """The paths of the modules that it was traced in, outermost first. torch lists them as ID or ID@CALL."""
        ids = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", {}))
        paths = (self._paths.get(int(number)) for number in ids if number.isdigit())
        return tuple(dict.fromkeys([root, *(path for path in paths if path is not None)]))

    def _is_within(self, path: str, root: str) -> bool:
        within = self._asked.within
        if within is None or self._names.holds_layers(root):
            return path == within
        return in_any_layer(path) == in_any_layer(within) or path == root  # it may serve other modules too


def _can_be_returned(node: Node) -> bool:
    """Not memory that is yet to be filled, nor a tensor that exists only inside a vmap."""
    in_vmap = torch._C._functorch.is_functorch_wrapped_tensor(node.meta["example_value"])
    return not in_vmap and "empty" not in str(node.target)


def _computes(node: Node) -> bool:
    return node.op.startswith("call") and (
        is_tensor(node) or isinstance(node.meta.get("example_value"), tuple)
    )


def _of_weights(nodes: Sequence[Node], examples: Sequence[Any]) -> set[Node]:
    """What is made of weights alone is as large as they are, and is checked where it is used."""
    inputs = [node for node in nodes if node.op == "placeholder"]
    found = {node for node, example in zip(inputs, examples) if isinstance(example, torch.nn.Parameter)}
    for node in nodes:
        tensors = [source for source in node.all_input_nodes if is_tensor(source) or _computes(source)]
        if tensors and found.issuperset(tensors):
            found.add(node)
    return found


def _also_return(module: GraphModule, names: set[str]) -> None:
    """Copies, since a value may be changed in place later."""
    graph, copies = module.graph, []
    *nodes, output = graph.nodes
    for node in nodes:
        if node.name in names:
            with graph.inserting_after(node):
                copies.append(graph.call_method("clone", (node,)))
            copies[-1].meta["example_value"] = node.meta["example_value"]
    output.args = ((*output.args[0], *copies),)
    module.recompile()


def _moved(path: str, old_root: str, new_root: str) -> str:
    if old_root == new_root or not is_within(path, old_root):
        return path
    return ".".join(part for part in (new_root, path[len(old_root) :].lstrip(".")) if part)
