"""Which tensor of a graph is which, from its dataflow alone.

Names are no guide: the converter joins those of siblings, so K's also says `q_proj`. Every layer is found from its
KV cache, whose outputs a signature does name.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from bisect_hooks.engines.litert.graph import LINEAR, Graph, Operator, Unfamiliar, only

Place = tuple[int | None, str]  # layer and tensor
CACHE_NAMES = {"k_cache": "kv_cache_k_{}", "v_cache": "kv_cache_v_{}"}
ACTIVATIONS = ("LOGISTIC", "GELU", "RELU", "TANH")


@dataclass(frozen=True)
class Norm:
    input: int
    output: int
    epsilon: float
    weight: int | None  # the converter drops one that is all ones


class Anatomy:
    """What a signature lacks is left out: a prefill's last layer stops at K and V."""

    def __init__(self, graph: Graph, embedder: Graph | None = None) -> None:
        self.graph, self.embedder = graph, embedder
        self.tensors: dict[Place, int] = {}
        self.linears: dict[Place, Operator] = {}
        self.norms: dict[Place, Norm] = {}
        self.writes: dict[Place, Operator] = {}  # to the caches
        self.scores: dict[int, tuple[Operator, Operator]] = {}  # by layer: Q times K, and its softmax
        self.unfamiliar: dict[str, None] = {}
        self.layers = 0
        norms = [norm for op in graph.maker.values() if op.kind == "RSQRT" and (norm := _norm(graph, op))]
        self._norm_of = {norm.input: norm for norm in norms}
        self._norm_making = {norm.output: norm for norm in norms}
        while CACHE_NAMES["k_cache"].format(self.layers) in graph.outputs:
            with self.noting():
                self._layer(self.layers)
            self.layers += 1
        if "logits" in graph.outputs:
            with self.noting():
                head = only(graph.linears_before(graph.outputs["logits"]), "this output layer")
                self.linears[None, "logits"] = head
                self._norm_before(None, "final_norm", head)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Gives up on one part of the graph, and keeps what was found until then."""
        try:
            yield
        except Unfamiliar as what:
            self.unfamiliar[str(what)] = None

    def _layer(self, layer: int) -> None:
        graph = self.graph
        for cache, name in CACHE_NAMES.items():
            write = graph.made_by(graph.outputs.get(name.format(layer), -1), "DYNAMIC_UPDATE_SLICE")
            if write is None:
                raise Unfamiliar("this way to write the KV cache")
            self.writes[layer, cache] = write
        keys, values = (self.writes[layer, cache] for cache in CACHE_NAMES)
        k, v = (
            only(graph.linears_before(write.inputs[1]), "these keys and values") for write in (keys, values)
        )
        with self.noting():
            residual = self._norm_before(layer, "attn_norm", k).input
            self.tensors[(layer - 1, "out") if layer else (None, "embed")] = residual
        if k is v:
            self.unfamiliar["one linear for Q, K and V"] = None
        else:
            self._linear(layer, "v", v)
            self._rotated(layer, "k", k, graph.source(keys.inputs[1]))
        if graph.linears_after(values.output):
            self._after_cache(layer, keys, values, fused=k is v)

    def _after_cache(self, layer: int, keys: Operator, values: Operator, fused: bool) -> None:
        graph = self.graph
        projection = only(graph.linears_after(values.output), "a KV cache that layers share")
        self.tensors[layer, "attn"] = projection.inputs[0]
        self._linear(layer, "attn_out", projection)
        with self.noting():
            inside = graph.upstream(projection.inputs[0], (keys.output, values.output))
            softmax = only([op for op in inside if op.kind == "SOFTMAX"], "this attention")
            before = graph.upstream(softmax.inputs[0], (keys.output,))
            product = only([op for op in before if op.kind == "BATCH_MATMUL"], "this attention")
            self.scores[layer] = product, softmax
            if not fused:
                q = only(graph.linears_before(product.inputs[0]), "these queries")
                self._rotated(layer, "q", q, graph.unscaled(product.inputs[0])[0])
        middle = self._added(layer, "post_attn_norm", projection)
        if middle not in self._norm_of:
            raise Unfamiliar("a norm that is not RMSNorm")
        self._keep_norm(layer, "mlp_norm", self._norm_of[middle])
        self.tensors[layer, "out"] = self._added(layer, "post_mlp_norm", self._mlp(layer))

    def _mlp(self, layer: int) -> Operator:
        graph = self.graph
        first = graph.linears_after(self.tensors[layer, "mlp_norm"])
        down = only(list({op for linear in first for op in graph.linears_after(linear.output)}), "this MLP")
        self.tensors[layer, "act"] = down.inputs[0]
        self._linear(layer, "mlp_out", down)
        gates = [linear for linear in first if graph.used_by(linear.output, *ACTIVATIONS)]
        if len(first) == 2 and len(gates) == 1:
            self._linear(layer, "gate", gates[0])
            self._linear(layer, "up", next(linear for linear in first if linear is not gates[0]))
        else:
            self.unfamiliar["an MLP without separate gate and up linears"] = None
        return down

    def _rotated(self, layer: int, name: str, linear: Operator, end: int) -> None:
        """Q or K, its norm if it has one, and RoPE if anything lies between that and `end`."""
        self._linear(layer, name, linear)
        last = linear.output
        if norm := self._norm_of.get(last):
            last = self._keep_norm(layer, f"{name}_norm", norm).output
        if end != last:
            self.tensors[layer, f"{name}_rope"] = end

    def _added(self, layer: int, post_norm: str, linear: Operator) -> int:
        """The residual stream, once a block's last linear has been added to it."""
        last = linear.output
        if norm := self._norm_of.get(last):
            last = self._keep_norm(layer, post_norm, norm).output
        return only(self.graph.used_by(last, "ADD"), "a block that is not simply added to its input").output

    def _linear(self, layer: int, name: str, linear: Operator) -> None:
        assert linear.kind == LINEAR
        self.linears[layer, name], self.tensors[layer, name] = linear, linear.output

    def _norm_before(self, layer: int | None, name: str, linear: Operator) -> Norm:
        norm = self._norm_making.get(self.graph.source(linear.inputs[0]))
        if norm is None:
            raise Unfamiliar("a norm that is not RMSNorm")
        return self._keep_norm(layer, name, norm)

    def _keep_norm(self, layer: int | None, name: str, norm: Norm) -> Norm:
        self.norms[layer, name], self.tensors[layer, name] = norm, norm.output
        return norm


def _norm(graph: Graph, root: Operator) -> Norm | None:
    """x * rsqrt(mean(x * x) + epsilon) * weight, around its `root`."""
    add = graph.made_by(root.inputs[0], "ADD")
    epsilon = graph.scalar(add) if add else None
    if add is None or epsilon is None:
        return None
    total, factor = graph.unscaled(graph.variable(add))
    mean = graph.made_by(total, "MEAN", "SUM")
    square = graph.made_by(mean.inputs[0], "MUL", "SQUARE") if mean else None
    scaled = graph.used_by(root.output, "MUL")
    if mean is None or square is None or len(set(square.inputs)) != 1 or len(scaled) != 1:
        return None
    x, output = graph.source(square.inputs[0]), scaled[0].output
    terms = graph.shape(square.output)[-1] if mean.kind == "SUM" else 1
    if abs(factor * terms - 1) > 1e-5 or x not in map(graph.source, scaled[0].inputs):
        return None
    for weighted in graph.used_by(output, "MUL"):
        for index in weighted.inputs:
            if graph.constant(index) is not None:
                return Norm(x, weighted.output, epsilon, index)
    return Norm(x, output, epsilon, None)
