"""A graph's inputs and its cache, by the names that Optimum and onnxruntime-genai give them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import numpy as np

from bisect_hooks.core.audit import named
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.types import Tokens
from bisect_hooks.engines.exported.graph import Graph
from bisect_hooks.engines.exported.runtime import Arrays

IDS, PIXELS = "input_ids", "pixel_values"
_OF_TEXT = (IDS, "attention_mask", "position_ids", "token_type_ids")
_KNOWN = (*_OF_TEXT, "beam_idx", "num_logits_to_keep")
_CACHE = re.compile(r"(?:past_key_values|past|present)[._](?P<layer>\d+)[._](?P<half>key|value)")
_HALVES = {"key": "k_cache", "value": "v_cache"}

CacheKey = tuple[int, str]  # a layer, and `k_cache` or `v_cache`


def caches(names: Iterable[str]) -> dict[CacheKey, str]:
    found = ((_CACHE.match(name), name) for name in names)
    return {(int(match["layer"]), _HALVES[match["half"]]): name for match, name in found if match}


def source_of(graph: Graph, file: str) -> str:
    """The input from which the graph's activations come."""
    if set(graph.inputs) != {PIXELS}:
        _check_text_inputs(graph, file)
        return IDS
    # Their tensors are not shown, and no allowance is known for more than the one that cuts the patches.
    if sum("Conv" in node.kind and "Convert" not in node.kind for node in graph.nodes) > 1:
        raise Refusal(f"{file} has several convolutions, which this engine cannot judge. Use engine=python.")
    return PIXELS


def _check_text_inputs(graph: Graph, file: str) -> None:
    if "use_cache_branch" in graph.inputs:
        raise Refusal(
            f"{file} merges two graphs under an If node, whose tensors cannot be shown. "
            "Export it with a newer Optimum, which makes one graph, or name decoder_model.onnx."
        )
    past = caches(graph.inputs)
    if unknown := [name for name in graph.inputs if name not in (*_KNOWN, *past.values())]:
        raise Refusal(
            f"{file} has inputs that this engine cannot fill: {named(unknown)}. It runs encoders and decoders of "
            f"text, with {', '.join(_OF_TEXT)} and past_key_values.N.key and .value, or of {PIXELS} alone. "
            "Rename them, or drive the graph yourself with engine=python."
        )
    if IDS not in graph.inputs or len(graph.inputs[IDS].shape) not in (0, 2):
        raise Refusal(
            f"{file} has no input {IDS} of [batch, position]. Export the whole model, from its tokens."
        )


def fixed_batch(graph: Graph) -> int | None:
    """The number of sequences, in a graph that was exported for no other."""
    shape = graph.inputs[IDS].shape
    return shape[0] if shape else None


def fixed_length(graph: Graph) -> int | None:
    """The number of tokens, in a graph that was exported for no other."""
    shape = graph.inputs[IDS].shape
    return shape[1] if shape else None


def padded(graph: Graph, texts: Sequence[Tokens], pad: int, on_left: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask, each [sequence, column]. A graph of a fixed batch gets the last text again."""
    longest, fixed = max(map(len, texts)), fixed_length(graph)
    if fixed and longest > fixed:
        raise Refusal(
            f"The graph was exported for {fixed:,} tokens, and the text has {longest:,}. "
            "Shorten it, or export with a dynamic length."
        )
    spare_rows = (fixed_batch(graph) or len(texts)) - len(texts)
    texts = [*texts] + [texts[-1]] * spare_rows
    shape = len(texts), fixed or longest
    ids, mask = np.full(shape, pad), np.zeros(shape, int)
    for row, text in enumerate(texts):
        columns = slice(-len(text), None) if on_left else slice(len(text))
        ids[row, columns], mask[row, columns] = text, 1
    return ids, mask


def token_inputs(graph: Graph, ids: np.ndarray, mask: np.ndarray, types: np.ndarray | None = None) -> Arrays:
    """`mask` covers what is cached too."""
    made = {
        IDS: ids,
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :],
        "token_type_ids": np.zeros_like(ids) if types is None else types,
        "beam_idx": np.arange(len(ids)),
        "num_logits_to_keep": np.array(0 if fixed_length(graph) else 1),  # 0 keeps all
    }
    return {name: made[name].astype(port.dtype) for name, port in graph.inputs.items() if name in made}


def empty_cache(graph: Graph, batch: int, head_dim: int | None) -> Arrays:
    """`head_dim` is for a graph that leaves it open."""
    empty = {}
    for name in caches(graph.inputs).values():
        port = graph.inputs[name]
        _, heads, length, channels = port.shape if len(port.shape) == 4 else (None,) * 4
        channels = channels or head_dim
        if length or not heads or not channels:
            raise Refusal(
                f"The graph's {name} is not [batch, heads, any length, channels]. "
                "Export it with a cache that grows, or drive it yourself with engine=python."
            )
        empty[name] = np.zeros((batch, heads, 0, channels), port.dtype)
    return empty
