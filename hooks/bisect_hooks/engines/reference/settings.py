from __future__ import annotations

from bisect_hooks.core.settings import EngineInfo

INFO = EngineInfo(
    name="reference",
    summary="Stock transformers in float32 on the CPU, with eager attention, widened one layer at a time.",
    modules=("torch", "transformers"),
    install="pip install torch transformers",
)
