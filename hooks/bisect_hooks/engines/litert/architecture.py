"""The Spec, read off the decode graph. What cannot be read is listed as unsupported, never guessed."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bisect_hooks.core.spec import LayerSpec, Rope, Spec
from bisect_hooks.engines.litert.anatomy import Anatomy
from bisect_hooks.engines.litert.graph import LAYOUT, LINEAR, Graph, Operator, Unfamiliar, only

_ROTATION = LAYOUT | {"MUL", "ADD", "SUB", "NEG", "SLICE", "CONCATENATION"}
_PLAIN_MASK = LAYOUT | {"CONCATENATION", "TILE", "BROADCAST_TO", "SELECT", "SELECT_V2", "LOGICAL_NOT"}
_ACTIVATIONS = {("LOGISTIC", "MUL", "MUL"): "silu", ("GELU", "MUL"): "gelu", ("MUL", "RELU"): "relu"}
_CLOSE = 2e-6  # float32 frequencies, against the same formula in float64


def sequence_axis(graph: Graph, write: Operator) -> int:
    """Of a cache: the one along which a decode step fills only a part."""
    sizes = zip(graph.shape(write.inputs[0]), graph.shape(write.inputs[1]))
    return only([axis for axis, (whole, part) in enumerate(sizes) if whole != part], "this KV cache")


def read_spec(anatomy: Anatomy) -> Spec:
    graph, write = anatomy.graph, anatomy.writes[0, "k_cache"]
    *heads, head_dim = np.delete(graph.shape(write.output), sequence_axis(graph, write)).tolist()
    found: dict[str, list[Any]] = {"norm_eps": [_tidy(norm.epsilon) for norm in anatomy.norms.values()]}
    layers = []
    for layer in range(anatomy.layers):
        parts: dict[str, Any] = {}
        for read in (_attention, _rope, _activation):
            with anatomy.noting():
                parts |= read(anatomy, layer)
        layers.append(LayerSpec(parts.pop("window", None), parts.pop("rope", None)))
        parts["qk_norm"] = (layer, "k_norm") in anatomy.norms
        parts["post_norms"] = (layer, "post_mlp_norm") in anatomy.norms
        for key, value in parts.items():
            found.setdefault(key, []).append(value)
    with anatomy.noting():
        found["embed_scale"] = [embedding(anatomy)[2]]
    with anatomy.noting():
        found["logit_softcap"] = [_logit_cap(anatomy)]
    _check_norms(anatomy, head_dim)
    uneven = [f"a {key} that differs between layers" for key, values in found.items() if len(set(values)) > 1]
    spec = Spec(
        family="litert",
        vocab=graph.shape(graph.outputs["logits"])[-1],
        hidden=_width(anatomy, "attn_out"),
        heads=_width(anatomy, "attn") // head_dim,
        kv_heads=math.prod(heads),
        head_dim=head_dim,
        mlp_width=_width(anatomy, "act"),
        layers=tuple(layers),
        attn_scale=head_dim**-0.5,
        unsupported=(*anatomy.unfamiliar, *uneven),
    )
    spec = replace(spec, **{key: values[0] for key, values in found.items() if values})
    # Gemma's checkpoints leave 1 out of each norm's weight, and the converter adds it. The model is the same
    # whichever way it is written, so this only lets the weights be compared with a checkpoint's.
    like_gemma = spec.activation == "gelu_tanh" or math.isclose(
        spec.embed_scale**2, spec.hidden, rel_tol=0.02
    )
    return replace(spec, norm_offset=float(like_gemma))


def embedding(anatomy: Anatomy) -> tuple[Graph, int, float]:
    """The graph that holds the table, the table, and the factor on its rows."""
    graph = anatomy.graph
    rows, scale = graph.unscaled(anatomy.tensors.get((None, "embed"), -1))
    if anatomy.embedder and rows == graph.inputs["embeddings"]:
        graph = anatomy.embedder
        rows, own = graph.unscaled(*graph.outputs.values())
        scale *= own
    lookup = graph.made_by(rows, "EMBEDDING_LOOKUP", "GATHER", "GATHER_ND")
    if lookup is None:
        raise Unfamiliar("this embedding")
    table = lookup.inputs[1] if lookup.kind == "EMBEDDING_LOOKUP" else lookup.inputs[0]
    return graph, table, scale


def _width(anatomy: Anatomy, name: str) -> int:
    return next((anatomy.graph.shape(t)[-1] for (_, own), t in anatomy.tensors.items() if own == name), 0)


def _tidy(value: float) -> float:
    """The shortest decimal that gives this float32."""
    return float(str(np.float32(value)))


def _check_norms(anatomy: Anatomy, head_dim: int) -> None:
    for (layer, name), norm in anatomy.norms.items():
        if name in ("q_norm", "k_norm") and anatomy.graph.shape(norm.output)[-1] != head_dim:
            anatomy.unfamiliar["a norm across heads"] = None
        partner = {"q_norm": "k_norm", "post_attn_norm": "post_mlp_norm"}.get(name)
        if partner and (layer, partner) not in anatomy.norms:
            anatomy.unfamiliar[f"{name} without {partner}"] = None


def _capped(graph: Graph, tensor: int) -> tuple[int, float, float | None]:
    """`tensor` is cap * tanh(scale * x / cap), or just scale * x. Returns x, the scale and the cap."""
    tensor, outer = graph.unscaled(tensor)
    if (tanh := graph.made_by(tensor, "TANH")) is None:
        return tensor, outer, None
    tensor, inner = graph.unscaled(tanh.inputs[0])
    return tensor, inner * outer, _tidy(outer)


def _logit_cap(anatomy: Anatomy) -> float | None:
    start, scale, cap = _capped(anatomy.graph, anatomy.graph.outputs["logits"])
    if not anatomy.graph.made_by(start, LINEAR) or not math.isclose(scale, 1, rel_tol=_CLOSE):
        raise Unfamiliar("scaled logits")
    return cap


def _attention(anatomy: Anatomy, layer: int) -> dict[str, Any]:
    graph = anatomy.graph
    if layer not in anatomy.scores:
        raise Unfamiliar("this attention")
    product, softmax = anatomy.scores[layer]
    masked = graph.made_by(softmax.inputs[0], "ADD")
    if masked is None:
        raise Unfamiliar("this attention mask")
    scores, mask = sorted(masked.inputs, key=lambda index: index not in graph.activations)
    start, scale, cap = _capped(graph, scores)
    if start != product.output or not graph.made_by(anatomy.tensors[layer, "attn"], "BATCH_MATMUL"):
        raise Unfamiliar("this attention")
    scale *= math.prod(graph.unscaled(index)[1] for index in product.inputs) * softmax.options.beta
    return {"attn_scale": _tidy(scale), "attn_softcap": cap, "window": _window(graph, mask)}


def _window(graph: Graph, mask: int) -> int | None:
    """The exporter narrows the caller's mask to the slots that are greater than position - window."""
    steps = graph.upstream(mask)
    if "mask" in graph.inputs and {step.kind for step in steps} <= _PLAIN_MASK:
        return None
    greater = only([step for step in steps if step.kind == "GREATER"], "this attention mask")
    oldest = graph.made_by(greater.inputs[1], "SUB")
    if oldest is None or (window := graph.scalar(oldest)) is None:
        raise Unfamiliar("this attention mask")
    return int(window)


def _rope(anatomy: Anatomy, layer: int) -> dict[str, Any]:
    graph, end = anatomy.graph, anatomy.tensors.get((layer, "k_rope"))
    if end is None:
        return {}
    start = anatomy.tensors.get((layer, "k_norm"), anatomy.tensors[layer, "k"])
    steps = graph.upstream(end, (start,))
    turns = [step for step in steps if step.output in graph.activations]
    cos = only([step for step in steps if step.kind == "COS"], "this RoPE")
    angles = only([step for step in graph.upstream(cos.inputs[0]) if step.kind == "MUL"], "this RoPE")
    frequencies = only([c for c in map(graph.constant, angles.inputs) if c is not None], "this RoPE")
    halves = {graph.shape(step.output)[-1] for step in turns if step.kind == "SLICE"}
    if (
        not {step.kind for step in turns} <= _ROTATION
        or len(frequencies) not in halves
        or len(frequencies) < 2
    ):
        raise Unfamiliar("this RoPE")
    gains = [graph.scalar(step) for step in graph.used_by(cos.output, "MUL")]
    rope = _fitted(frequencies.astype(np.float64))
    return {"rope": replace(rope, attention_factor=next((_tidy(gain) for gain in gains if gain), 1.0))}


def _fitted(frequencies: np.ndarray) -> Rope:
    count, factor = len(frequencies), float(f"{1 / frequencies[0]:.6g}")
    if not (frequencies > 0).all():
        raise Unfamiliar("this RoPE")
    powers = np.arange(count) / count
    exact = (frequencies[0] / frequencies[-1]) ** (1 / powers[-1])
    for base in (float(f"{exact:.{digits}g}") for digits in (5, 8)):
        if np.allclose(base**-powers / factor, frequencies, rtol=_CLOSE, atol=0):
            return Rope(base, 2 * count, kind="default" if factor == 1 else "linear", factor=factor)
    # The file has only the result of a scaling such as Llama 3's. A divisor for each frequency says it exactly.
    base = float(f"{(frequencies[0] / frequencies[1]) ** count:.4g}")
    divisors = tuple((base**-powers / frequencies).tolist())
    return Rope(base, 2 * count, kind="longrope", short_factors=divisors, long_factors=divisors)


def _activation(anatomy: Anatomy, layer: int) -> dict[str, Any]:
    if (layer, "gate") not in anatomy.tensors:
        return {}
    steps = [
        op for op in anatomy.graph.upstream(anatomy.tensors[layer, "act"]) if op.kind not in (*LAYOUT, LINEAR)
    ]
    name = _ACTIVATIONS.get(tuple(sorted(step.kind for step in steps)))
    if name is None:
        raise Unfamiliar("this activation function")
    approximate = any(step.kind == "GELU" and step.options and step.options.approximate for step in steps)
    return {"activation": "gelu_tanh" if approximate else name}
