"""Weight formats, as servers and their users name them."""

from __future__ import annotations

import re

from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.replies import Rounding

# TF32 rounds as float16 does, and never overflows. A float32 server may use it, or a float16 cache, unsaid.
_HALF = "tf32"
_FLOATS = {
    **dict.fromkeys(("float32", "f32", "fp32", "float", "float16", "f16", "fp16", "half"), _HALF),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}
_FOUR_BITS = ("awq", "gptq", "nf4", "fp4", "mxfp4", "nvfp4", "bitsandbytes")
_GGML = re.compile(r"i?q([2-8])_(\w+)")
_BITS = re.compile(r"int([2-8])|([2-8])-?bits?|w([2-8])a(?:8|16)")


def rounding_of(name: str) -> Rounding | None:
    """None for a name that is not known."""
    word = name.strip().lower()
    if word in _FLOATS:
        return Rounding(name, _FLOATS[word], _FLOATS[word])
    if word in ("fp8", "float8", "float8_e4m3"):
        return Rounding(name, "float8_e4m3", "bfloat16", inputs="float8_e4m3")
    if match := _GGML.fullmatch(word):
        return ggml_rounding(name, int(match[1]), super_blocks=match[2][0] not in "01")
    if word.partition("_")[0] in _FOUR_BITS:
        return Rounding(name, "int4/64", "bfloat16")
    if match := _BITS.fullmatch(word):
        inputs = "int8/row" if word.endswith("a8") else None
        return Rounding(name, f"int{match[1] or match[2] or match[3]}/64", "bfloat16", inputs)
    if (integer := integer_format(word)) and 2 <= integer[0] <= 8:
        return Rounding(name, word, "bfloat16")
    return None


def ggml_rounding(name: str, bits: int, super_blocks: bool = False) -> Rounding:
    """ggml rounds a product's input to 8 bits, and keeps the output layer in 6 or more."""
    inputs = "int8/256" if super_blocks else "int8/32"
    return Rounding(name, f"int{bits}/32", _HALF, inputs, head=f"int{max(bits, 6)}/32")


# Tried in this order for a server that does not say.
USUAL = (
    Rounding("bfloat16", "bfloat16", "bfloat16"),
    *(Rounding(f"int{bits}", f"int{bits}/64", "bfloat16") for bits in (8, 6, 4)),
)
