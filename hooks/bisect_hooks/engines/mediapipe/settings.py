from __future__ import annotations

from bisect_hooks.core.settings import DTYPES, EngineInfo, Setting

INFO = EngineInfo(
    name="mediapipe",
    summary="MediaPipe's older .bin of Gemma 2B, which has no graph: its weights, on the built-in decoder.",
    modules=("ai_edge_litert", "jax"),
    install="pip install 'bisect-cli[mediapipe]'",
    settings=(
        Setting("norm_dtype", str, "The format in which norms square and sum. Default: float32.", DTYPES),
    ),
    suffixes=(".bin",),
    environment=lambda settings: {"JAX_PLATFORMS": "cpu"},
)
