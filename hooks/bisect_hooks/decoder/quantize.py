"""Weight-only quantisation: symmetric int8, or int4 packed two to a byte, with one scale for each group."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

QUANTIZED = ("q", "k", "v", "attn_out", "gate", "up", "mlp_out")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    codes: Any  # [..., out, group, value]; for int4, the low nibbles are the group's first half
    scales: Any  # [..., out, group, 1]
    bits: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})  # the last group may be padded


def quantize(weight: np.ndarray, bits: int, group: int) -> Quantized:
    width = weight.shape[-1]
    padded = np.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, -width % group)])
    groups = padded.reshape(*weight.shape[:-1], -1, group)
    # The largest value takes the most negative code, so that none of the grid's levels is wasted.
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)
    levels = 2 ** (bits - 1)
    scales = peaks / -levels
    codes = np.minimum(np.rint(groups / np.where(scales == 0, 1, scales)), levels - 1).astype(np.int8)
    return packed(codes, scales, bits, width)


def packed(codes: np.ndarray, scales: np.ndarray, bits: int, width: int) -> Quantized:
    """`codes` are signed, one to a byte."""
    if bits == 4:
        low, high = np.split((codes + 8).view(np.uint8), 2, axis=-1)
        return Quantized(low | high << 4, scales, bits, width)
    return Quantized(codes, scales, bits, width)


def dequantize(xp: Any, weight: Quantized) -> Any:
    codes = weight.codes
    if weight.bits == 4:
        codes = xp.concatenate([codes & 15, codes >> 4], axis=-1).astype(xp.int8) - 8
    groups = codes.astype(xp.float32) * weight.scales
    return groups.reshape(*groups.shape[:-2], -1)[..., : weight.width]
