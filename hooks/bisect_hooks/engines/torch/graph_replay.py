"""Runs a graph operator by operator, going on from the compiled code's own values, so that no error is inherited."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate

from bisect_hooks.core.formats import roundoff
from bisect_hooks.engines.torch.arrays import HALF_FLOATS
from bisect_hooks.engines.torch.generation import Generation

# A fused kernel rounds less often than the operators that it stands for. So in a half format a value is wrong only if
# it is far from the same code in float32 too: further than the uncompiled code is, several times over.
ROUNDINGS = 4  # in u
TIMES_UNCOMPILED = 3
WITHOUT_FLOAT32 = 16  # in u, for operators that take only their own format
FLOOR = 5e-5  # float32 sums in another order, and another library's exp and tanh
_HIDDEN = -1e30  # any lower value is a mask's


@dataclass(frozen=True)
class WrongRows:
    """Where the first wrong row of a value is, and how many `rows` are wrong."""

    sequence: int
    position: int | None
    error: float | None
    allowance: float
    rows: int


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)


class GraphReplay:
    def __init__(self, module: GraphModule, graph: Graph, exposed: Sequence[Node], format: str) -> None:
        self._module, self._graph, self._exposed = module, graph, exposed
        self._roundoff = roundoff(format)
        self._written = {node for node in graph.nodes if is_tensor(node) and _is_written(node)}
        # A choice that is made from floats, such as a router's, may fall either way at a tie.
        floats: set[Node] = set()
        for node in graph.nodes:
            if _is_float(node) or floats.intersection(node.all_input_nodes):
                floats.add(node)
        self._judged = {node for node in exposed if _is_float(node) or node not in floats}

    def copies(self, inputs: Sequence[Any]) -> list[Any]:
        """Of those that the graph writes to, such as a static cache."""
        nodes = (node for node in self._graph.nodes if node.op == "placeholder")
        return [value.clone() if node in self._written else value for node, value in zip(nodes, inputs)]

    def wrong(
        self, inputs: Sequence[Any], values: Sequence[torch.Tensor], generation: Generation
    ) -> Iterator[tuple[Node, WrongRows]]:
        compiled, least = dict(zip(self._exposed, values)), max(ROUNDINGS * self._roundoff, FLOOR)
        doubted: dict[Node, torch.Tensor] = {}
        precise: dict[Node, torch.Tensor] = {}

        def doubt(node: Node, expected: torch.Tensor) -> None:
            if node in self._judged and _first_over(least, expected, compiled[node], generation):
                doubted[node] = expected.clone()

        def keep(node: Node, expected: torch.Tensor) -> None:
            if node in doubted:
                precise[node] = expected.clone()

        _StepByStep(self._module, self._graph, compiled, self._written, doubt).run(*self.copies(inputs))
        if doubted and least > FLOOR:
            try:
                _InFloat32(self._module, self._graph, compiled, self._written, keep).run(*self.copies(inputs))
            except RuntimeError:
                least = WITHOUT_FLOAT32 * self._roundoff
        for node, expected in doubted.items():
            allowance = least
            if node in precise:
                own = max(float(errors.max()) for *_, errors in _errors(precise[node], expected, generation))
                expected, allowance = precise[node], least + TIMES_UNCOMPILED * own
            if rows := _first_over(allowance, expected, compiled[node], generation):
                yield node, rows


class _StepByStep(Interpreter):
    def __init__(
        self,
        module: GraphModule,
        graph: Graph,
        compiled: dict[Node, torch.Tensor],
        written: set[Node],
        check: Callable[[Node, torch.Tensor], None],
    ) -> None:
        super().__init__(module, graph=graph)
        self._compiled, self._written, self._check = compiled, written, check

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if n not in self._compiled:
            return result
        self._check(n, result)
        if n in self._written and 0 in result.stride():
            return result
        # What is written to must stay the same memory as its views. Anything else may be a view of a weight.
        return (result if n in self._written else torch.empty_like(result)).copy_(self._compiled[n])


class _InFloat32(_StepByStep):
    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().placeholder(target, args, kwargs)
        return value if isinstance(value, torch.nn.Parameter) else _widened(value)  # weights, one at a time

    def fetch_args_kwargs_from_env(self, n: Node) -> Any:
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        return map_aggregate(args, _widened), map_aggregate(kwargs, _widened)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_FLOATS else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_FLOATS else value


def _is_float(node: Node) -> bool:
    return is_tensor(node) and (
        node.meta["example_value"].is_floating_point() or node.meta["example_value"].is_complex()
    )


def _is_written(node: Node) -> bool:
    """A tensor shares its version with its views, and each change in place raises it."""
    example = node.meta["example_value"]
    return example.is_inference() or example._version > 0


def _first_over(
    allowance: float, expected: torch.Tensor, actual: torch.Tensor, generation: Generation
) -> WrongRows | None:
    for sequence, positions, errors in _errors(expected, actual, generation):
        if failing := torch.nonzero(errors > allowance).flatten().tolist():
            error = errors[failing[0]]
            size = float(error) if error.isfinite() else None
            # A tensor without a row for each token, such as what an expert is given, counts as one row.
            pass_has_several = generation.end - generation.first > 1
            lumped = len(positions) == 1 and pass_has_several and expected.shape[1:2] != (1,)
            return WrongRows(
                sequence, None if lumped else positions[failing[0]], size, allowance, len(failing)
            )
    return None


def _errors(
    expected: torch.Tensor, actual: torch.Tensor, generation: Generation
) -> Iterator[tuple[int, list[int], torch.Tensor]]:
    """For each sequence: positions, and the relative error at each. A row that `expected` has lost has none."""
    if not expected.numel():
        return
    ours, theirs = (generation.rows_of(_plain(tensor)) for tensor in (expected, actual))
    for (sequence, positions, wanted), (_, _, got) in zip(ours, theirs):
        sizes = wanted.norm(dim=1)
        # A row that is nearly zero is the difference of larger ones, and carries their rounding.
        errors = (got - wanted).norm(dim=1) / sizes.clamp(min=max(float(sizes.nanmedian()) / 4, 1e-30))
        yield sequence, positions.tolist(), errors.nan_to_num(torch.inf, torch.inf).where(sizes.isfinite(), 0)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return _plain(torch.view_as_real(tensor.resolve_conj()).flatten(-2))
    return tensor.cpu().double().clamp(min=_HIDDEN).contiguous()
