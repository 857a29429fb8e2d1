"""Faults in what an engine stores, made through its `patch` setting."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bisect_hooks.decoder.quantize import Quantized, dequantize, quantize


def spoil_cache(
    model: Any, how: str, layer: int, tensor: str, step: int, position: int, size: float
) -> Callable:
    """jax: changes the cache once, and it stays so."""

    def tap(name: Any, x: Any) -> Any:
        if (name.layer, name.tensor, name.step) != (layer, tensor, step):
            return x
        held = np.array(x, np.float32)[0]  # [slot, channel]
        if how == "stale":  # the write is lost, and the slot keeps what an earlier request left there
            held[position] = np.random.default_rng(0).permutation(held[0])
        elif how == "shifted":
            held[position:] = np.roll(held, 1, axis=0)[position:]
        elif how == "overwritten":
            held[position] = held[position + 1]
        else:
            held[position] *= 1 + size
        return held[None]

    return tap


def spoil_weight(model: Any, how: str, layer: int, name: str, other: str = "") -> Callable:
    """jax: a weight that a converter got wrong."""
    weights = model.weights[layer]
    weight = weights[name]
    if how == "swapped":
        weights[name], weights[other] = weights[other], weight
    elif how == "mis-packed":
        weights[name] = replace(weight, codes=weight.codes << 4 | weight.codes >> 4)
    elif isinstance(weight, Quantized):
        weights[name] = quantize(np.asarray(dequantize(np, weight)).T, weight.bits, 32)
    else:
        weights[name] = weight.T
    return lambda name, x: x  # with a tap the engine runs operation by operation, and compiles no layer


def scale_parameter(model: Any, suffix: str, gain: float) -> None:
    """torch: one stored weight."""
    (parameter,) = (value for name, value in model.named_parameters() if name.endswith(suffix))
    parameter.mul_(gain)


def round_linears(model: Any, bits: int, group: int | None) -> None:
    """torch: the jax engine's quantiser, at any width. With no group, a whole matrix shares one scale."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and (".layers." in name or ".h." in name):
            weight = parameter.detach().numpy()
            weight = weight.T if ".h." in name else weight  # GPT-2 keeps [in, out]
            rows = weight if group else weight.reshape(1, -1)
            packed = quantize(np.ascontiguousarray(rows), bits, min(group or rows.size, rows.shape[1]))
            weight[...] = dequantize(np, packed).reshape(weight.shape)
