"""How a cache stores its keys and values: as they are, or quantised."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from bisect_hooks.core.errors import Refusal

_SCALE_BYTES = 4
# As in nvfp4, turboquant_k8v4 and ultraquant_4bit.
_BITS = re.compile(r"(?:int|fp|float|[kv_])([2-8])(?![0-9])")


@dataclass(frozen=True)
class CacheStorage:
    format: str | None = None  # None: the model's own
    element: torch.dtype | None = None  # what a byte of the cache is, where it is quantised
    scales: tuple[torch.Tensor | float, ...] | None = None  # of K and V; None: each head ends in its own

    def decode(self, stored: torch.Tensor, half: int) -> torch.Tensor:
        """`stored` is [position, head, channel], of the keys (half 0) or the values (1)."""
        if self.element is None or stored.element_size() != 1:
            return stored
        if self.scales is None:
            scales = stored[..., -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
            return stored[..., :-_SCALE_BYTES].view(self.element).float() * scales.view(torch.float32)
        scale = torch.as_tensor(self.scales[half], device=stored.device).float().reshape(-1, 1)
        return stored.view(self.element).float() * scale


def cache_storage(
    name: str, head_dim: int, scales: tuple[torch.Tensor | float, ...], float8: torch.dtype
) -> CacheStorage:
    """`name` is the library's `kv_cache_dtype`, and `float8` the e4m3 type of this hardware."""
    if name == "auto":
        return CacheStorage()
    if name in ("float32", "bfloat16", "float16"):
        return CacheStorage(name)
    own_scales = None if name.endswith("per_token_head") else scales
    if "e5m2" in name:
        return CacheStorage("float8_e5m2", torch.float8_e5m2, own_scales)
    if name.startswith(("fp8", "float8")):
        return CacheStorage("float8_e4m3", float8, own_scales)
    if name.startswith("int8"):
        return CacheStorage(f"int8/{head_dim}", torch.int8, own_scales)
    # The rest pack several values into a byte, and are not decoded. Their names say how few bits they keep.
    bits = [int(number) for number in _BITS.findall(name)]
    if not bits:
        raise Refusal(f"How much a cache in {name} rounds is not known. Use another kv_cache_dtype.")
    return CacheStorage(f"int{min(bits)}/{head_dim}")
