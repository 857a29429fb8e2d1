"""Weights both ways: a checkpoint's as MaxText's parameters, and the loaded parameters as ours."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import coarsest, round_to, widen
from bisect_hooks.core.names import NORMS
from bisect_hooks.core.types import Weight
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.engines.maxtext.architecture import SIZES
from bisect_hooks.engines.maxtext.layout import OUTSIDE, Layout, Path


def to_maxtext(checkpoint: Checkpoint, layout: Layout) -> dict[str, Any]:
    """The tree of parameters, on the host."""
    spec, config = layout.spec, layout.config
    _check_fit(checkpoint, layout)
    flat: dict[Path, Any] = {}
    stacks: dict[Path, list[np.ndarray]] = defaultdict(list)
    for layer in (None, *range(len(spec.layers))):
        weights = checkpoint.weights(layer)
        if biases := [weight.name for name, weight in weights.items() if name.endswith(".bias")]:
            raise Refusal(f"MaxText's {spec.family} has no place for {biases[0]}. Use another engine.")
        for name, (path, index) in _leaves(layout, layer).items():
            values = _converted(layout, name, widen(weights[name].values)).astype(config.weight_dtype)
            if index is None:
                flat[path] = values
            else:
                stacks[path].append(values)
        checkpoint.release()
    for path in list(stacks):
        flat[path] = np.stack(stacks.pop(path), config.param_scan_axis)
    return unflatten_dict(flat)


def from_maxtext(parameters: Mapping[str, Any], layout: Layout, layer: int | None) -> dict[str, Weight]:
    """As the kernels get them: MaxText casts each weight to `dtype` where it uses it."""
    spec, config = layout.spec, layout.config
    leaves = _leaves(layout, layer)
    if layer is None and spec.tied:
        leaves["logits"] = leaves["embed"]
    weights = {}
    for name, (path, index) in leaves.items():
        leaf: Any = parameters
        for key in path:
            leaf = leaf[key]
        if index is not None:
            leaf = leaf[(slice(None),) * config.param_scan_axis + (index,)]
        used_as = config.dtype.name
        if name == "logits" and spec.tied:
            used_as = "bfloat16"  # whatever dtype says
        elif name == "logits" and config.logits_dot_in_fp32:
            used_as = "float32"
        values = _restored(layout, name, round_to(np.asarray(leaf).astype(np.float32), used_as))
        weights[name] = Weight(values, coarsest((used_as, leaf.dtype.name)), "/".join(path))
    return weights


def _leaves(layout: Layout, layer: int | None) -> dict[str, tuple[Path, int | None]]:
    """By our name: the parameter's path, and the layer's index on its scanned axis."""
    prefix, index = ((), None) if layer is None else layout.place(layer)
    return {
        name: ((*prefix, *module, _parameter(name)), index)
        for name, module in (OUTSIDE if layer is None else layout.modules).items()
        if not (name == "logits" and layout.spec.tied)
    }


def _parameter(name: str) -> str:
    if name in NORMS:
        return "scale"
    return "embedding" if name == "embed" else "kernel"


def _converted(layout: Layout, name: str, values: np.ndarray) -> np.ndarray:
    spec = layout.spec
    if (channels := layout.channels(name, len(values))) is not None:
        values = values[np.argsort(channels)]
    if name in NORMS:
        return values + np.float32(spec.norm_offset)
    if name == "embed":
        return values * np.float32(spec.embed_scale)
    kernel = values.T * np.float32(layout.fold(name))
    if name in ("q", "k", "v"):
        return kernel.reshape(spec.hidden, -1, spec.head_dim)
    return kernel.reshape(-1, spec.head_dim, spec.hidden) if name == "attn_out" else kernel


def _restored(layout: Layout, name: str, values: np.ndarray) -> np.ndarray:
    spec = layout.spec
    if name in NORMS:
        values = values - np.float32(spec.norm_offset)
    elif name == "embed":
        values = values / np.float32(spec.embed_scale)
    elif name == "logits" and spec.tied:
        if layout.config.normalize_embedding_logits:
            values = values / np.float32(math.sqrt(spec.hidden))
    else:
        matrix = values.reshape(-1, spec.hidden) if name == "attn_out" else values.reshape(len(values), -1)
        values = matrix.T / np.float32(layout.fold(name))
    channels = layout.channels(name, len(values))
    return np.ascontiguousarray(values if channels is None else values[channels])


def _check_fit(checkpoint: Checkpoint, layout: Layout) -> None:
    held, asked = checkpoint.spec, layout.spec
    if asked.unsupported:
        raise Refusal(
            f"A Hugging Face checkpoint cannot be loaded with {', '.join(asked.unsupported)}. "
            "Convert it with MaxText, and give load_parameters_path."
        )
    different = [
        name for name in (*SIZES, "family", "qk_norm") if getattr(held, name) != getattr(asked, name)
    ]
    if different or len(held.layers) != len(asked.layers):
        raise Refusal(
            f"These settings give MaxText another {' and '.join(different) or 'number of layers'} than the "
            "checkpoint has. Leave them out: the checkpoint's config sets the shape."
        )
