"""ggml's number types, in our words."""

from __future__ import annotations

import re

import gguf
import numpy as np

from bisect_hooks.core.errors import Refusal

_FLOATS = {"F32": ("float32", np.float32), "F16": ("float16", np.float16), "BF16": ("bfloat16", np.uint16)}
_SCALED_BY_16 = ("Q2_K", "Q3_K", "Q6_K", "NVFP4")
_SUPER_BLOCK = 256


def format_of(type: str) -> str:
    if type in _FLOATS:
        return _FLOATS[type][0]
    bits = re.search(r"\d", type)
    if type.startswith("TQ") or bits is None:  # three levels
        return f"int2/{_SUPER_BLOCK}"
    return f"int{bits[0]}/{16 if type in _SCALED_BY_16 else 32}"


def input_format_of(type: str, on_gpu: bool) -> str | None:
    """What a matrix product with weights of this type rounds its input to."""
    if type in _FLOATS:
        return None if type == "F32" else format_of(type)
    block = gguf.GGML_QUANT_SIZES[_known(type)][0]
    return f"int8/{_SUPER_BLOCK if block == _SUPER_BLOCK and not on_gpu else 32}"


def decode(data: np.ndarray, type: str, shape: tuple[int, ...]) -> np.ndarray:
    """Bytes as float32, float16 or bfloat16 bits."""
    if type in _FLOATS:
        return data.view(_FLOATS[type][1]).reshape(shape)
    try:
        with np.errstate(all="ignore"):
            return gguf.dequantize(data.reshape(*shape[:-1], -1), _known(type))
    except NotImplementedError:
        raise _unknown(type) from None


def type_number(type: str) -> int:
    return int(_known(type.upper()))


def _known(type: str) -> gguf.GGMLQuantizationType:
    if type not in gguf.GGMLQuantizationType.__members__:
        raise _unknown(type)
    return gguf.GGMLQuantizationType[type]


def _unknown(type: str) -> Refusal:
    return Refusal(
        f"This release of the gguf package cannot read the type {type}. Run `pip install -U gguf`."
    )
