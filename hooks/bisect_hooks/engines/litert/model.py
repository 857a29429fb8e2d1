"""A .tflite as a language model: its signatures, checked for what we need to drive them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.litert.anatomy import Anatomy
from bisect_hooks.engines.litert.architecture import read_spec, sequence_axis
from bisect_hooks.engines.litert.flatbuffer import DAMAGE, damaged, is_weight_store, parse
from bisect_hooks.engines.litert.graph import Graph, Unfamiliar
from bisect_hooks.engines.litert.weights import check_readable

_CONVERT = "Convert the checkpoint with litert-torch's default options."


class Model:
    def __init__(self, data: memoryview, name: str, embedder: memoryview | None = None) -> None:
        try:
            self.parsed = parse(data)
            graphs = [Graph(self.parsed, signature) for signature in self.parsed.signatureDefs or ()]
            lookup = _one_token_signature(embedder) if embedder is not None else None
        except DAMAGE:
            raise damaged(name) from None
        if is_weight_store(self.parsed):
            raise Refusal(
                f"{name} is MediaPipe's older format, which has weights and no graph. Set engine=mediapipe."
            )
        decode = next((graph for graph in graphs if graph.key == "decode"), None)
        if decode is None or "logits" not in decode.outputs or "kv_cache_k_0" not in decode.outputs:
            raise Refusal(
                f"{name} has no decode signature with logits and a KV cache, as a language model has. {_CONVERT}"
            )
        _check_inputs(decode, lookup, name)
        self.decode = Anatomy(decode, lookup if "embeddings" in decode.inputs else None)
        prefills = [
            Anatomy(graph) for graph in graphs if graph.key.startswith("prefill") and _fits(graph, decode)
        ]
        self.prefills = sorted(prefills, key=length_of)
        self.composites = sorted({name for graph in graphs for name in graph.composites})
        try:
            if len(self.decode.writes) < 2 * self.decode.layers:
                raise Unfamiliar("this way to write the KV cache")
            self.sequence_axes = {
                place: sequence_axis(decode, write) for place, write in self.decode.writes.items()
            }
            sizes = {
                decode.shape(self.decode.writes[place].output)[axis]
                for place, axis in self.sequence_axes.items()
            }
            if len(sizes) > 1 or _given_shape(decode) != (1, 1):
                raise Unfamiliar("batches, or caches of several lengths")
            check_readable(self.decode)
            self.slots, self.spec = sizes.pop(), read_spec(self.decode)
        except Unfamiliar as what:
            raise Refusal(
                f"{name} cannot be run: the litert engine does not know {what}. {_CONVERT}"
            ) from None

    def prefill_plan(self, count: int) -> Iterator[tuple[Anatomy, int, int]]:
        """Signatures for the first `count` tokens, each with its start and end: the shortest that will do."""
        start = 0
        while start < count:
            # Padding is written to the cache too, and a write that would pass its end is moved back.
            usable = [s for s in self.prefills if start + length_of(s) <= self.slots] or [self.decode]
            signature = next((s for s in usable if start + length_of(s) >= count), usable[-1])
            end = min(start + length_of(signature), count)
            yield signature, start, end
            start = end


def length_of(signature: Anatomy) -> int:
    return _given_shape(signature.graph)[-1]


def _given_shape(graph: Graph) -> tuple[int, ...]:
    """[batch, token]"""
    return graph.shape(graph.inputs["tokens" if "tokens" in graph.inputs else "embeddings"])[:2]


def _one_token_signature(data: memoryview) -> Graph | None:
    parsed = parse(data)
    for graph in (Graph(parsed, signature) for signature in parsed.signatureDefs or ()):
        if len(graph.inputs) == len(graph.outputs) == 1 == math.prod(graph.shape(*graph.inputs.values())):
            return graph
    return None


def _check_inputs(decode: Graph, embedder: Graph | None, name: str) -> None:
    fed = set(decode.inputs) - set(decode.outputs)
    if fed - {"mask"} not in ({"tokens", "input_pos"}, {"embeddings", "input_pos"}):
        raise Refusal(
            f"{name} takes {', '.join(sorted(fed)[:6])}, and the litert engine feeds only tokens or embeddings, "
            f"input_pos and mask. {_CONVERT} For a .litertlm, engine=litertlm compares its log-probabilities."
        )
    if "embeddings" in fed:
        row = decode.shape(decode.inputs["embeddings"])[-1]
        if embedder is None or math.prod(embedder.shape(*embedder.outputs.values())) != row:
            raise Refusal(
                f"{name} takes embeddings, and has no embedder that makes them. Give the whole bundle."
            )
    if any(decode.type(tensor) not in ("FLOAT32", "FLOAT16") for tensor in decode.outputs.values()):
        raise Refusal(
            f"{name} has integer activations. Only dynamic and weight-only quantisation can be compared."
        )


def _fits(prefill: Graph, decode: Graph) -> bool:
    """Whether it works on decode's cache: a file may have signatures for images, or for another cache length."""
    caches = [name for name in decode.inputs if name in decode.outputs]
    return set(prefill.inputs) == set(decode.inputs) and all(
        prefill.shape(prefill.inputs[name]) == decode.shape(decode.inputs[name]) for name in caches
    )
