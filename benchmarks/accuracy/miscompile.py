"""Patches that compile a model in the ways that people do, with backends that get one operator wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

WAYS = ("method", "forward", "returned", "layers", "layer methods")


def compiled(model: Any, way: str, backend: Any = "eager") -> Any:
    layers = max((m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), key=len)
    if way == "returned":
        return torch.compile(model, backend=backend)
    if way == "method":
        model.compile(backend=backend)
    elif way == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    elif way == "layers":
        for number, layer in enumerate(layers):
            layers[number] = torch.compile(layer, backend=backend)
    elif way == "layer methods":
        for layer in layers:
            layer.compile(backend=backend)
    else:  # the name of a function in the model's file
        code = sys.modules[type(model).__module__]
        setattr(code, way, torch.compile(getattr(code, way), backend=backend))
    return None


def miscompiled(
    model: Any, module: str, operator: str, factor: float, way: str = "method", then: str = "eager"
) -> Any:
    """The last such operator in the module's own code gives `factor` times its result."""
    return compiled(
        model, way, scaling(lambda graph: in_module(graph, model, module, operator)[-1:], factor, then)
    )


def in_module(graph: GraphModule, model: Any, module: str, operator: str) -> list[Node]:
    paths = {str(id(each)): path for path, each in model.named_modules()}

    def innermost(node: Node) -> str | None:
        keys = (key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {})))
        return next((paths[key].replace("._orig_mod", "") for key in keys if key in paths), None)

    return [node for node in named(graph, operator) if innermost(node) == module]


def named(graph: GraphModule, operator: str) -> list[Node]:
    return [node for node in graph.graph.nodes if getattr(node.target, "__name__", node.target) == operator]


def scaling(choose: Callable[[GraphModule], list[Node]], factor: float, then: str = "eager") -> Any:
    def backend(graph: GraphModule, examples: list[Any]) -> Any:
        for node in choose(graph):
            with graph.graph.inserting_after(node):
                scaled = graph.graph.call_function(torch.mul, (node, factor))
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)
        graph.recompile()
        return torch._dynamo.lookup_backend(then)(graph, examples)

    return backend


def wrong_inductor_pass(model: Any) -> None:
    """Each reciprocal square root becomes a reciprocal."""

    def rewrite(graph: Any) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default):
            node.target = torch.ops.aten.reciprocal.default

    norm = model.model.layers[1].post_attention_layernorm
    norm.compile(options={"post_grad_custom_post_pass": rewrite})
