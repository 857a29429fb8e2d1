"""What MaxText honestly rounds to, where that is not its dtype."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import jax

from bisect_hooks.core.arithmetic import JAX_DEFAULT_MATMUL
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.names import CACHES
from bisect_hooks.core.types import Note
from bisect_hooks.engines.maxtext.architecture import word
from bisect_hooks.engines.maxtext.layout import Layout


def matmul_format(platform: str, precision: str = "default") -> str:
    """What products round float32 inputs to. JAX has several words for each precision."""
    level = jax.lax.Precision(precision)
    if platform not in JAX_DEFAULT_MATMUL or level == jax.lax.Precision.HIGHEST:
        return "float32"
    return JAX_DEFAULT_MATMUL[platform] if level == jax.lax.Precision.DEFAULT else "tf32"


def tensor_formats(layout: Layout, platform: str) -> dict[str, str]:
    config, spec = layout.config, layout.spec
    # The products of a tied head, of a one-hot embedding and of the fused kernels ignore matmul_precision.
    ignoring = {
        "logits": spec.tied,
        "embed": config.use_iota_embed,
        "attn": word(config.attention) != "dot_product" or config.use_ragged_attention,
    }
    default = coarsest((config.dtype.name, matmul_format(platform)))
    formats = {tensor: default for tensor, ignores in ignoring.items() if ignores}
    if not config.quantize_kvcache:
        return formats
    kind = word(config.kv_quant_dtype)
    if kind == "fp8":  # its kernels round the query too
        return formats | dict.fromkeys((*CACHES, "attn"), "float8_e4m3")
    heads = 1 if word(config.kv_quant_axis) == "dkv" else spec.kv_heads
    formats |= dict.fromkeys(CACHES, f"{kind}/{heads * spec.head_dim}")
    # Otherwise only the cache's scales, which are bfloat16, touch attention.
    return formats | {"attn": f"{kind}/{spec.head_dim}" if _quantises_prefill() else "bfloat16"}


def rounding_notes(formats: Mapping[str, str]) -> Iterator[Note]:
    if formats.get("attn", "").startswith("int4"):
        yield Note(
            "cache",
            "With kv_quant_dtype=int4, this MaxText also rounds the prompt's keys and values to 4 bits inside "
            "attention. That can hide a small fault at attn, or be blamed there: --ignore attn judges the rest.",
        )


def _quantises_prefill() -> bool:
    """Releases built on AQT round a prompt's keys and values by head inside attention, apart from the cache."""
    from maxtext.inference.kvcache import KVQuant

    return hasattr(KVQuant, "einsum_fn_with_rhs_qtensor")
