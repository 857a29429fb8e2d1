"""The format that LiteRT computes in, whether it is driven directly or by LiteRT-LM."""

from __future__ import annotations

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import Settings


def precision_of(settings: Settings, own_key: str, on_gpu: bool) -> str:
    """`own_key` is the library's name for the setting, which `dtype` may stand for."""
    asked = {settings[key] for key in (own_key, "dtype") if key in settings}
    if len(asked) > 1 or "bfloat16" in asked:
        raise Refusal(
            f"LiteRT computes in float32 or float16. Set {own_key} to one of them, and leave out dtype."
        )
    if asked:
        return asked.pop()
    return "float16" if on_gpu else "float32"
